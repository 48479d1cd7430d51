"""The pages of the docs, and the blocks of Python in them."""

import re

from benchmarks.server import ROOT

DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
PAGES = sorted(DOCS.rglob("*.md"))


def blocks_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


# Each of these runs alone. The tutorial's blocks are the parts of one program.
BLOCKS = [
    (page.relative_to(DOCS).as_posix(), code)
    for page in PAGES
    if page not in (TUTORIAL, DOCS / "contributing.md")
    for code in blocks_in(page)
]


def block(mark):
    [code] = [code for _, code in BLOCKS if mark in code]
    return code
