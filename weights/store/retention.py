"""Which versions may be erased. The rules use no disk, no Ray and no clock."""

import bisect
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from weights.adapter import VersionKey
from weights.api import LEASE_S
from weights.store.records import Policy, Record


class _Lease(NamedTuple):
    keys: frozenset[VersionKey]
    expires: float


class LeaseTable(dict[str, _Lease]):
    """Owns the router's leases, by id. Each keeps the versions that some requests run on."""

    def renew(self, leases: Mapping[str, Iterable[VersionKey]], now: float) -> None:
        for lease_id, keys in leases.items():
            self[lease_id] = _Lease(frozenset(keys), now + LEASE_S)

    def release(self, lease_ids: Iterable[str], now: float) -> None:
        """End these leases, and those that have run out."""
        expired = [lease_id for lease_id, lease in self.items() if lease.expires < now]
        for lease_id in (*lease_ids, *expired):
            self.pop(lease_id, None)

    def versions(self) -> set[VersionKey]:
        return {key for lease in self.values() for key in lease.keys}


def expendable(
    policies: Collection[Policy],
    leased: set[VersionKey],
    keep_versions: int,
    keep_bytes: float,
    run: int,
) -> list[VersionKey]:
    """The versions that no rule keeps. `run` is the number of the present run."""
    records = {record.key: record for policy in policies for record in policy.records.values()}
    kept = set(leased)
    spare: list[Record] = []  # These are kept as far as the budget goes.
    for versions in (policy.versions for policy in policies):
        # A start erases nothing: restored versions stay until a trainer publishes after them.
        trained = versions and versions[-1].run == run and versions[-1].request_id
        kept.update(record.key for record in (versions[-1:] if trained else versions))
        spare += versions[-keep_versions:-1] if trained else ()
        # A damaged version is left for its owner to look at, or to mend.
        kept.update(record.key for record in versions if record.pinned or record.error)

    def with_bases(keys: set[VersionKey]) -> set[VersionKey]:
        own = keys & records.keys()
        return (own | {records[key].runs_on.key for key in own}) & records.keys()

    def with_newest(count: int) -> set[VersionKey]:
        return with_bases(kept | {record.key for record in spare[:count]})

    def is_over(count: int) -> bool:
        return _bytes(frozenset(records[key].files for key in with_newest(count))) > keep_bytes

    spare.sort(key=lambda record: -record.created)
    count = len(spare)
    if is_over(count):
        count = bisect.bisect_left(range(1, count + 1), True, key=is_over)
    keeping = with_newest(count)
    return [key for key in records if key not in keeping]


@functools.lru_cache(1)  # The rules are applied often, and versions come seldom.
def _bytes(folders: frozenset[frozenset[tuple[int, int]]]) -> int:
    return sum(size for _, size in frozenset[tuple[int, int]]().union(*folders))
