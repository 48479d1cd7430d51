"""The calls that have ended."""

from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from deployments.router.history.shelves import Shelves
from rollgraph.protocol.summary import Activity, CallRecord

# How many are kept, by the least rollouts in a call. So a flood of small calls leaves the steps.
CALLS = {64: 500, 16: 500, 2: 200, 0: 200}

_SPANS = TypeAdapter(list[Activity])


@dataclass(frozen=True)
class _PastCall:
    """Its spans stay JSON until they are asked for, since they would be most of the objects."""

    record: CallRecord
    spans: bytes


class CallLog:
    """Owns the summaries and the timelines."""

    def __init__(self, shelves: Shelves) -> None:
        self._shelves = {
            least: shelves.add(f"calls of {least} or more", _PastCall, limit)
            for least, limit in CALLS.items()
        }

    def add(self, record: CallRecord) -> None:
        rollouts = record.summary.rollouts
        shelf = next(shelf for least, shelf in self._shelves.items() if rollouts >= least)
        shelf.put(record.id, _PastCall(replace(record, spans=[]), _SPANS.dump_json(record.spans)))

    def since(self, since: float) -> list[CallRecord]:
        """Without their spans."""
        shelves = self._shelves.values()
        found = [call.record for shelf in shelves for call in shelf.changed_since(since)]
        return sorted(found, key=lambda record: record.summary.began_at)

    def find(self, id: str) -> list[CallRecord]:
        found = filter(None, (shelf.get(id) for shelf in self._shelves.values()))
        return [replace(call.record, spans=_SPANS.validate_json(call.spans)) for call in found]
