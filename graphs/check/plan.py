"""Which checks run on this machine, and in what order."""

import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphs.check import shapes
from graphs.check.processes import Died, Processes
from graphs.check.report import Case, Finding, Machine

LIBRARIES = {"torch": "torch", "vllm": "vllm", "mlx": "mlx_lm", "tinygrad": "tinygrad"}
MODELS = ("dense", "hybrid", "mixture")
BYTES_PER_ENGINE = 5 << 30  # of a tiny model, with its processes

Rows = Iterator[tuple[Case, Finding]]


def installed() -> list[str]:
    return [name for name, library in LIBRARIES.items() if find_spec(library)]


class Plan:
    """Owns one run. Its work is named and not imported, since only the children load torch."""

    def __init__(
        self, processes: Processes, scratch: Path, backends: list[str], small: bool
    ) -> None:
        self._processes = processes
        self._scratch = scratch
        self._backends = backends
        self._small = small
        self.machine: Machine
        [self.machine] = processes.run("machine", "graphs.check.machine:survey")
        if self.machine.device == "cpu" and sys.platform == "linux":
            processes.share_imports()

    def rows(self) -> Rows:
        yield from self._tiny_models()
        yield from self._large_model()

    def _tiny_models(self) -> Rows:
        """Several at once, since most of an engine's time here is its start."""
        machine = self.machine
        jobs = [("truth:check", case) for name in self._backends for case in self._cases(name)]
        if "torch" in self._backends and machine.device != "mps":
            jobs.append(("truth:check_sharing", Case("torch", "dense", self._usual_dtype)))
        memory = min(machine.memory_bytes, machine.host_memory_bytes)
        with ThreadPoolExecutor(max(1, min(machine.cores, memory // BYTES_PER_ENGINE))) as pool:
            try:
                running = [
                    pool.submit(list, self._run(work, case, machine, self._new_folder()))
                    for work, case in jobs
                ]
                for job in running:
                    yield from job.result()
            except BaseException:  # The pool would wait for all its jobs.
                self._processes.stop()
                raise

    def _cases(self, backend: str) -> list[Case]:
        if backend == "tinygrad":  # It serves no other.
            return [Case(backend, "dense", "float32")]
        cases = []
        for model in MODELS:
            dtypes = ["float32", self.machine.half]
            # vLLM needs 16 bits for LoRA on a GPU, and for recurrent layers on a CPU.
            if backend == "vllm" and (self.machine.gpus(backend) or model == "hybrid"):
                dtypes.remove("float32")
            if self._small and model != "dense":
                dtypes = [self._usual_dtype] if self._usual_dtype in dtypes else dtypes
            cases += [Case(backend, model, dtype) for dtype in dtypes]
        return cases

    def _large_model(self) -> Rows:
        """One at a time, since each measures the whole device."""
        shape = shapes.SMALL if self._small else shapes.largest_that_fits(self.machine)
        dtype, folder = self._usual_dtype, self._new_folder()
        device = Case(self.machine.device, shape.name, dtype)
        with shapes.weights_in_memory(folder):
            try:
                work = "graphs.check.speed:prepare"
                [track] = self._processes.run("bandwidth", work, shape, self.machine, folder)
            except Died as error:
                yield device, Finding("bandwidth", "FAILED", str(error))
                return
            yield device, track.limit(dtype)
            baseline = Case("transformers", shape.name, dtype)
            yield from self._run("speed:of_transformers", baseline, track)
            for backend in self._backends:
                case = Case(backend, shape.name, dtype)
                if backend == "tinygrad":
                    yield case, Finding("speed", "skipped", "it runs one sequence at a time")
                elif self.machine.device != "cpu" and not self.machine.accelerates(backend):
                    yield case, Finding("speed", "skipped", "it runs only on this machine's CPU")
                else:
                    yield from self._run("speed:of_backend", case, track)

    @property
    def _usual_dtype(self) -> str:
        return "float32" if self.machine.device == "cpu" else self.machine.half

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _run(self, work: str, case: Case, *args: Any) -> Rows:
        name = "-".join((case.backend, case.model, case.dtype, work.partition(":")[2]))
        try:
            for finding in self._processes.run(name, f"graphs.check.{work}", case, *args):
                yield case, finding
        except Died as error:
            yield case, Finding("runs to the end", "FAILED", str(error))
