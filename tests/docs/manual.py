"""The manual as data: each page's code blocks, code spans, links and anchors."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
NOT_RUN = re.compile(r"<!-- not run: (.+) -->")


@dataclass
class Block:
    page: Path
    line: int
    language: str
    text: str
    excuse: str | None  # The reason in the marker above it.

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


@dataclass
class Page:
    file: Path
    blocks: list[Block] = field(default_factory=list)
    spans: list[str] = field(default_factory=list)
    sections: dict[str, list[str]] = field(default_factory=dict)  # The spans under each second-level heading.
    links: list[str] = field(default_factory=list)
    anchors: set[str] = field(default_factory=set)

    def __str__(self):
        return str(self.file.relative_to(ROOT))

    def runnable(self, language):
        return [block for block in self.blocks if block.language == language and not block.excuse]


def anchors_of(headings):
    """As GitHub makes them: a repeated heading gets a number."""
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def read_page(file):
    page = Page(file)
    headings = []
    section = ""
    tokens = MarkdownIt("commonmark").enable("table").parse(file.read_text(encoding="utf-8"))
    for before, token in zip([tokens[0], *tokens], tokens, strict=False):
        if token.type == "fence":
            marker = before.type == "html_block" and NOT_RUN.fullmatch(before.content.strip())
            page.blocks.append(Block(file, token.map[0] + 1, token.info, token.content, marker[1] if marker else None))
        if token.type != "inline":
            continue
        page.links += [target for child in token.children for key in ("href", "src") if (target := child.attrGet(key))]
        if before.type == "heading_open":
            headings.append("".join(child.content for child in token.children))
            section = headings[-1] if before.tag == "h2" else section
        spans = [child.content for child in token.children if child.type == "code_inline"]
        page.spans += spans
        page.sections.setdefault(section, []).extend(spans)
    page.anchors = anchors_of(headings)
    return page


PAGES = {
    file: read_page(file)
    for pattern in ("README.md", "docs/*.md", "examples/*/README.md")
    for file in sorted(ROOT.glob(pattern))
}
BLOCKS = [block for page in PAGES.values() for block in page.blocks]
