"""Runs the manual's code as it is written."""

import importlib.util
import os
import re
import sys

import pytest
from manual import BLOCKS, PAGES, ROOT

RUN = {"sh", "python", "cpp"}
ONLY_SHOWN = {"text", "json", "cmake"}


def require_package_for(code):
    if re.search(r"(import|from|-m) octile\b", code) and not importlib.util.find_spec("octile"):
        pytest.skip("the Python package octile is not installed")


def function_of(name, blocks):
    """Each block is a scope inside the one before, so that it can use that one's names or declare them again."""
    body = "".join(f'{{\n#line {block.line + 1} "{block.page}"\n{block.text}' for block in blocks)
    return f"void {name}() {re.sub(r'(?m)^#include.*', '', body)}{'}' * len(blocks)}\n"


def test_every_block_has_a_known_language():
    assert not [str(block) for block in BLOCKS if block.language not in RUN | ONLY_SHOWN]


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.excuse], ids=str)
def test_marked_block(block):
    assert block.language in RUN, "the marker has no effect here"
    pytest.skip(f"{block}: {block.excuse}")


@pytest.mark.parametrize("block", [block for page in PAGES.values() for block in page.runnable("sh")], ids=str)
def test_shell_block(block, run):
    require_package_for(block.text)
    run("bash", "-euo", "pipefail", "-c", block.text)


@pytest.mark.parametrize("page", [page for page in PAGES.values() if page.runnable("python")], ids=str)
def test_python_blocks(page, run, tmp_path):
    """A page's blocks are one script, whose lines have the numbers of the page's."""
    code = ""
    for block in page.runnable("python"):
        code += "\n" * (block.line - code.count("\n")) + block.text
    require_package_for(code)
    script = tmp_path / "page.py"
    script.write_text(code, encoding="utf-8")
    run(sys.executable, script)


@pytest.mark.parametrize("page", [page for page in PAGES.values() if page.runnable("cpp")], ids=str)
def test_cpp_blocks(page, program, run, tmp_path):
    """A page's blocks are the statements of one program, unless they have a `main` themselves."""
    blocks = page.runnable("cpp")
    programs = [block.text for block in blocks if "int main(" in block.text]
    if statements := [block for block in blocks if block.text not in programs]:
        includes = "".join(line for block in statements for line in re.findall(r"(?m)^#include.*\n", block.text))
        programs.append(includes + function_of("page", statements) + "int main() { page(); }\n")
    libraries = program.parents[1] / "lib"
    # The linker need not find what the library itself depends on: the loader does.
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries},--allow-shlib-undefined", "-loctile"]
    for code in programs:
        source = tmp_path / "page.cpp"
        source.write_text(code, encoding="utf-8")
        run(os.environ.get("CXX", "c++"), "-std=c++20", f"-I{ROOT / 'include'}", source, *linking, "-o", "page")
        run("./page")
