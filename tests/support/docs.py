"""The blocks of Python in the docs."""

import re

from benchmarks.server import ROOT

BLOCKS = [
    (page.name, code)
    for page in sorted((ROOT / "docs").glob("*.md"))
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


def block(mark):
    [code] = [code for _, code in BLOCKS if mark in code]
    return code
