"""Each start of the graph is a run, and each version records the run that made it.

That is how the graph tells the versions which it restored from those which were published to it.
"""

from dataclasses import dataclass

from pydantic import TypeAdapter

RUNS_FILE = "runs.json"
MAX_RUNS = 1000  # that are remembered, for the clients which outlive them


@dataclass(frozen=True)
class Run:
    id: str  # the same for all of a graph's processes, however often they restart
    number: int  # rises with each run. Versions from before runs were recorded have 0.
    resume: bool | None  # the config's


RUNS_JSON = TypeAdapter(list[Run])
