"""What a check finds, and how it is printed."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["ok", "FAILED", "skipped"]
GB = 1e9
ON_THE_CPU = {("mlx", "cuda"), ("vllm", "mps")}  # backends, on machines that do not suit them
DETAIL_WIDTH = 70


@dataclass(frozen=True)
class Machine:
    device: str  # `cuda`, `mps` or `cpu`
    name: str
    memory_bytes: int  # free, on the device
    host_memory_bytes: int  # free
    cores: int
    half: str  # the type of 16 bits that the device computes in
    versions: dict[str, str]

    def accelerates(self, backend: str) -> bool:
        """Whether the backend should run on a device other than the CPU."""
        return self.device != "cpu" and (backend, self.device) not in ON_THE_CPU

    def gpus(self, backend: str) -> int:
        """As Ray would give them to a replica."""
        return int(self.device == "cuda" and self.accelerates(backend))

    def __str__(self) -> str:
        libraries = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        room = f"{self.memory_bytes / GB:.0f} GB free, {self.cores} cores"
        return f"{self.name} ({self.device}), {room}\n{libraries}"


@dataclass(frozen=True)
class Case:
    """One engine that is started."""

    backend: str
    model: str
    dtype: str


@dataclass(frozen=True)
class Finding:
    check: str
    outcome: Outcome
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


def judged(check: str, passed: bool, detail: str, **figures: float) -> Finding:
    return Finding(check, "ok" if passed else "FAILED", detail, figures)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def line(*cells: str) -> str:
    """A row of the table. Its columns are fixed, so that each row is printed as it is found."""
    start = "{:<13}{:<12}{:<10}{:<21}{:<9}".format(*cells[:-1])
    return start + f"\n{' ' * len(start)}".join(textwrap.wrap(cells[-1], DETAIL_WIDTH))


def summary(findings: list[Finding], seconds: float) -> str:
    counts = Counter(finding.outcome for finding in findings)
    tally = f"{counts['ok']} ok, {counts['FAILED']} failed, {counts['skipped']} skipped"
    return f"{tally}, in {seconds:.0f} s"
