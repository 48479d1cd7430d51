"""Which versions may be erased. The rules use no disk, no Ray and no clock."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from weights.adapter import VersionKey, base_key
from weights.api import LEASE_S
from weights.store.records import Policy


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
    policies: Collection[Policy], leased: set[VersionKey], keep_versions: int, run: int
) -> list[VersionKey]:
    """The versions that no rule keeps. `run` is the number of the present run."""
    kept = set(leased)
    for versions in (policy.versions for policy in policies):
        # A start erases nothing: restored versions stay until a trainer publishes after them.
        trained = versions and versions[-1].run == run and versions[-1].request_id
        kept.update(record.key for record in (versions[-keep_versions:] if trained else versions))
        # A damaged version is left for its owner to look at, or to mend.
        kept.update(record.key for record in versions if record.pinned or record.error)
    records = [record for policy in policies for record in policy.records.values()]
    kept |= {base_key(record.base) for record in records if record.key in kept}
    return [record.key for record in records if record.key not in kept]
