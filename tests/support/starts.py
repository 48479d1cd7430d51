"""A replica whose first starts fail."""

import os
import signal
from pathlib import Path

from deployments.replica.deployment import Replica


class UnluckyReplica(Replica):
    """While the folder in its `STARTS` has a file `fail`, it fails as its pool's name says."""

    def wrap_backend(self, backend):
        folder = Path(os.environ["STARTS"])
        if (folder / "fail").exists():
            (folder / self._info.id).touch()
            if self._pool.name == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise MemoryError("the device is full")
        return backend
