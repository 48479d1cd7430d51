"""Node-local folders that do not outlast a killed replica for long."""

from pathlib import Path

from rollgraph.process import temporary


def scratch_folder() -> Path:
    return temporary.folder("rollgraph-replica-")
