"""The manual's pages, parted into fenced blocks and the text around them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.M | re.S)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def pages():
    """Each page's text, by its path from the root."""
    paths = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}


def blocks(language=None):
    return [
        Block(page, text.count("\n", 0, fence.start(2)) + 1, *fence.groups())
        for page, text in pages().items()
        for fence in FENCE.finditer(text)
        if language in (None, fence[1])
    ]


def prose(text):
    return FENCE.sub("", text)
