"""`rollgraph unpack`: writes stored full weights as a folder that transformers opens."""

import shutil
import sys
from pathlib import Path

from rollgraph.protocol.folders import UNREADABLE
from weights.checkpoint.stored import unpack

folder, out = map(Path, sys.argv[1:])
if out.exists():
    sys.exit(f"error: {out} exists already")
try:
    unpack(folder, out, link=False)
except UNREADABLE as error:
    shutil.rmtree(out, ignore_errors=True)
    sys.exit(f"error: {folder} cannot be unpacked as a version of full weights: {error}")
