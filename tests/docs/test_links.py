"""Everything that the manual points at exists, and so does every page that the code points at."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from manual import PAGES, ROOT

SOURCE_FOLDERS = ("bench", "cmake", "examples", "include", "python", "scripts", "src", "tests")
SOURCE_SUFFIXES = {".cmake", ".cpp", ".cu", ".cuh", ".h", ".js", ".py", ".sh", ".txt"}


def local_links(page):
    """The file and the anchor of each link that stays in the checkout."""
    for link in map(urlsplit, page.links):
        if not link.scheme:
            yield (page.file.parent / unquote(link.path)).resolve() if link.path else page.file, unquote(link.fragment)


@pytest.mark.parametrize("page", PAGES.values(), ids=str)
def test_links_and_anchors_resolve(page):
    def resolves(file, anchor):
        return file in PAGES and anchor in PAGES[file].anchors if anchor else file.exists()

    assert not [f"{file}#{anchor}" for file, anchor in local_links(page) if not resolves(file, anchor)]


@pytest.mark.parametrize("page", PAGES.values(), ids=str)
def test_named_source_files_exist(page):
    code = " ".join([*page.spans, *(block.text for block in page.blocks if block.language == "sh")])
    paths = re.findall(rf"(?<![\w/.$-])(?:{'|'.join(SOURCE_FOLDERS)})/[\w./*-]+", code)
    assert not [path for path in paths if not any(ROOT.glob(path.rstrip("/")))]


def test_the_readme_lists_every_page():
    linked = {file for file, _ in local_links(PAGES[ROOT / "README.md"])}
    assert not [str(page) for file, page in PAGES.items() if file.name != "README.md" and file not in linked]


def test_pages_that_the_code_names_exist():
    sources = [
        file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in SOURCE_SUFFIXES
    ]
    named = {name for file in sources for name in re.findall(r"docs/[\w-]+\.md", file.read_text(errors="replace"))}
    assert named
    assert not [name for name in named if ROOT / name not in PAGES]
