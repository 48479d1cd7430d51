"""Starts and stops the cluster. Importing this does not import Ray."""

import os
import sys
from pathlib import Path
from typing import Self

from graphs.cluster import private_api, stand_in
from graphs.cluster.forks import ForkServer


def use_stand_ins(folder: Path) -> Path:
    """Prepare for nodes whose worker is `stand_in`. Returns the path for their fork server."""
    path = folder / "forks"
    os.environ[stand_in.SOCKET] = str(path)
    os.environ[stand_in.WORKER] = private_api.worker_script()
    return path


class LocalCluster:
    """Owns Ray's processes and the fork server. Make it before Ray is imported.

    The fork server's imports are the longest part of a start, so they begin first.
    """

    def __init__(self, folder: Path) -> None:
        os.environ.update(private_api.QUIET_ENV | private_api.ONE_NODE_ENV | dict(os.environ))
        path = use_stand_ins(folder)
        self._forks = ForkServer(path) if sys.platform == "linux" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        import ray

        ray.shutdown()
        self.do_without_forks()

    def start(self) -> None:
        import ray

        with private_api.lean_node(worker=stand_in.__file__):
            ray.init("local", include_dashboard=False)

    def do_without_forks(self) -> None:
        """Workers start in the ordinary way from now on."""
        if self._forks:
            self._forks.close()
        self._forks = None

    def wait_for_imports(self) -> None:
        """A worker that starts before this has returned imports torch by itself."""
        if self._forks:
            self._forks.wait()
