"""A trainer in a process of its own, which runs the functions that a test hands it."""

import contextlib
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

state = SimpleNamespace()  # what a trainer keeps between calls


class Trainer:
    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pid = self(os.getpid)

    def __call__(self, function, *args):
        return self.start(function, *args).result(200)

    def start(self, function, *args):
        return self._pool.submit(function, *args)

    def kill(self):
        if self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._pool.shutdown()
            self.pid = None
