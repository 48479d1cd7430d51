"""Node-local folders that do not outlast a killed replica for long."""

import os
import shutil
import tempfile
from pathlib import Path

import psutil

PREFIX = "rollgraph-replica-"


def scratch_folder() -> Path:
    for stale in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        owner = stale.name.removeprefix(PREFIX).partition("-")[0]
        if owner.isdigit() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(stale, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=f"{PREFIX}{os.getpid()}-"))
