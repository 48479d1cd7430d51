"""The restart rules. Each start of the graph is a run, and each version records its run.

That is how the graph tells the versions which it restored from those which were published to it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rollgraph.errors import UnknownVersion
from weights.store.records import Record

MAX_RUNS = 1000  # that are remembered, for the clients which outlive them


@dataclass(frozen=True)
class Run:
    id: str  # the same for all of a graph's processes, however often they restart
    number: int  # rises with each run. Versions from before runs were recorded have 0.
    resume: bool | None  # the config's


class Runs:
    """Owns the runs on one state folder, and says which versions a client's run goes on from."""

    def __init__(
        self, stored: list[Run], run_id: str, resume: bool | None, records: Iterable[Record]
    ) -> None:
        self.is_new = not stored or stored[-1].id != run_id  # False if only the actor restarted
        if self.is_new:
            numbers = [0, *(record.run for record in records), *(run.number for run in stored)]
            stored = [*stored, Run(run_id, max(numbers) + 1, resume)]
        self.present = stored[-1]
        self.history = stored[-MAX_RUNS:]  # An id may recur, if another graph came in between.
        self._by_id = {run.id: run for run in self.history}

    def goes_on(self, versions: list[Record], run_id: str | None = None) -> bool | None:
        """Whether a request that names no version means the last of these, or else version 0.

        None if only the user can say. `run_id` is the run that the client connected to.
        """
        run = self._by_id.get(run_id or self.present.id)
        if run is None:  # It was on another state folder.
            return True if versions and versions[-1].run == self.present.number else None
        if not versions or versions[-1].run >= run.number:
            return True
        return self.present.resume if run.resume is None else run.resume

    def choose(self, policy: str, versions: list[Record], run_id: str | None) -> int:
        """The number of the version for a request that names none."""
        numbers = [record.key.number for record in versions]
        if (goes_on := self.goes_on(versions, run_id)) is not None:
            return numbers[-1] if goes_on and numbers else 0
        if run_id and run_id not in self._by_id:
            raise UnknownVersion(
                "the graph has restarted on another state_dir, which lacks the versions that this "
                f"client knew: publish to {policy!r} again, or connect again",
                "version",
            )
        raise UnknownVersion(
            f"policy {policy!r} has versions from before the graph started, {numbers[-20:]}, and "
            "this request names none. Name one, or publish, or roll back (`rollgraph rollback "
            f"{numbers[-1]}` goes on from the latest, and 0 from the base model). Or start the "
            "graph with `resume: true` (--resume) or `resume: false` (--fresh)",
            "version",
        )
