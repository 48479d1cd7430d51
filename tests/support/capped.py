"""The in-memory graph in a child process, under a cap on its memory and its CPU time."""

import contextlib
import json
import resource
import subprocess
import sys
import threading
from dataclasses import dataclass

import psutil

MB = 1 << 20
MAX_CPU_S = 600
MAX_GROWTH_MB = 3000
WATCH_S = 0.02


@dataclass
class Cost:
    cpu_s: float = 0.0
    memory_mb: float = 0.0  # the most that the process grew by


class Capped:
    def __init__(self, url, process):
        self.url, self._process = url, process
        self._peak = self._start = process.memory_info().rss

    @contextlib.contextmanager
    def cost(self):
        """Of the graph's process, while the block runs."""
        cost, began = Cost(), self._cpu_s()
        self._peak = before = self._process.memory_info().rss
        yield cost
        cost.cpu_s = self._cpu_s() - began
        cost.memory_mb = (max(self._peak, self._process.memory_info().rss) - before) / MB

    def watch(self, done):
        """A cap on address space would count what torch only reserves, so this looks at its use."""
        with contextlib.suppress(psutil.NoSuchProcess):
            while not done.wait(WATCH_S):
                self._peak = max(self._peak, self._process.memory_info().rss)
                if self._peak - self._start > MAX_GROWTH_MB * MB:
                    self._process.kill()

    def _cpu_s(self):
        times = self._process.cpu_times()
        return times.user + times.system


@contextlib.contextmanager
def deploy(**config):
    command, pipe = [sys.executable, "-m", __name__, json.dumps(config)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:
        url = next(line for line in child.stdout if line.startswith("http://")).strip()
        graph, done = Capped(url, psutil.Process(child.pid)), threading.Event()
        threading.Thread(target=graph.watch, args=[done], daemon=True).start()
        try:
            yield graph
        finally:
            done.set()
            child.communicate()


if __name__ == "__main__":
    from tests.support import memory

    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))
    with memory.deploy(**json.loads(sys.argv[1])) as served:
        served.wait_for_replicas(1)
        print(served.url, flush=True)
        sys.stdin.read()  # until the test ends
