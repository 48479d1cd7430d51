"""Which versions exist, which are held, and which may go. No disk, no Ray, no clock."""

from collections.abc import Iterable, Mapping

from rollgraph.errors import InvalidAdapter, UnknownVersion
from rollgraph.protocol.options import DEFAULT_POLICY
from weights.adapter import VersionKey, base_key
from weights.api import LEASE_S, Catalog
from weights.store.folder import Policy, Record
from weights.store.runs import Run


class Registry:
    def __init__(self, policies: dict[str, Policy], keep_versions: int, runs: list[Run]) -> None:
        """The last of `runs` is the present one."""
        self.policies = policies
        self.run = runs[-1]
        self._runs = {run.id: run for run in runs}
        self._keep = keep_versions
        self._leases: dict[str, tuple[frozenset[VersionKey], float]] = {}

    def listed(self, policy: str) -> list[Record]:
        """A policy's versions, oldest first."""
        line = self.policies.get(policy)
        records = line.records.items() if line else ()
        return [record for number, record in records if line and number > line.deleted_through]

    def latest(self, policy: str) -> int:
        listed = self.listed(policy)
        return listed[-1].key.number if listed else 0

    def goes_on(self, policy: str, run: str | None = None) -> bool | None:
        """Whether a caller that names no version means the policy's latest, or else version 0.

        None if only the user can say. `run` is the one that the caller connected to.
        """
        listed = self.listed(policy)
        if (own := self._runs.get(run or self.run.id)) is None:  # it was on another state folder
            return True if listed and listed[-1].run == self.run.number else None
        if not listed or listed[-1].run >= own.number:
            return True
        return self.run.resume if own.resume is None else own.resume

    def current(self, policy: str, run: str | None = None) -> int:
        """The version for a caller that names none."""
        if (goes_on := self.goes_on(policy, run)) is not None:
            return self.latest(policy) if goes_on else 0
        if run and run not in self._runs:
            raise UnknownVersion(
                "the graph has restarted on another state_dir, which lacks the versions that this "
                f"client knew: publish to {policy!r} again, or connect again",
                "version",
            )
        numbers = [record.key.number for record in self.listed(policy)]
        raise UnknownVersion(
            f"policy {policy!r} has versions from before the graph started, {numbers[-20:]}, and "
            "this request names none. Name one, or publish, or roll back (`rollgraph rollback "
            f"{numbers[-1]}` goes on from the latest, and 0 from the base model). Or start the "
            "graph with `resume: true` (--resume) or `resume: false` (--fresh)",
            "version",
        )

    def undecided(self) -> list[str]:
        """The restored policies that serve only requests which name a version."""
        return [name for name in self.policies if self.goes_on(name) is None]

    def usual_base(self, run: str | None = None) -> int:
        """The version whose full weights the default policy runs on, and new adapters too."""
        listed = self.listed(DEFAULT_POLICY)
        return listed[-1].base if listed and self.goes_on(DEFAULT_POLICY, run) else 0

    def base_of(self, key: VersionKey) -> int:
        return self.record(key).base if key.number else 0

    def check_base_may_change(self, policy: str) -> None:
        if policy != DEFAULT_POLICY:
            raise InvalidAdapter(
                f"full weights under {policy!r} would break the policy {DEFAULT_POLICY!r}: "
                "publish them to that one",
                "policy",
            )
        latest = self.catalog().latest
        if others := [name for name in latest if name != DEFAULT_POLICY and latest[name]]:
            raise InvalidAdapter(
                f"other base weights would break the policy {others[0]!r}: delete it first"
            )

    def full_versions(self) -> list[VersionKey]:
        """The sound ones, newest first."""
        records = reversed(self.listed(DEFAULT_POLICY))
        return [record.key for record in records if record.is_full and not record.error]

    def newest(self) -> list[Record]:
        """Each policy's latest version, the most recently published last."""
        records = [listed[-1] for name in self.policies if (listed := self.listed(name))]
        return sorted(records, key=lambda record: record.created)

    def next_key(self, policy: str) -> VersionKey:
        line = self.policies.get(policy)
        return VersionKey(policy, (line.last_number if line else 0) + 1)

    def add(self, record: Record) -> None:
        line = self.policies.setdefault(record.key.policy, Policy(record.key.policy))
        line.records[record.key.number] = record
        line.last_number = record.key.number

    def check_policy(self, policy: str) -> None:
        if policy != DEFAULT_POLICY and not self.listed(policy):
            known = ", ".join(list(self.catalog().latest)[:10])
            raise UnknownVersion(f"there is no policy {policy!r} (there are: {known})", "policy")

    def find(self, policy: str, version: int | None, run: str | None = None) -> VersionKey:
        """A version that is stored and sound."""
        self.check_policy(policy)
        key = VersionKey(policy, self.current(policy, run) if version is None else version)
        if key.number and key.number not in (stored := [r.key.number for r in self.listed(policy)]):
            raise UnknownVersion(
                f"policy {policy!r} has no version {key.number} (it has {[0, *stored][-20:]})",
                "version",
            )
        return self.servable(key)

    def servable(self, key: VersionKey) -> VersionKey:
        """`key`, if a call that holds it already can go on."""
        if key.number and (error := self.record(key).error):
            raise UnknownVersion(f"version {key} cannot be served: {error}", "version")
        if (base := base_key(self.base_of(key))).number and base != key:
            self.servable(base)
        return key

    def record(self, key: VersionKey) -> Record:
        try:
            return self.policies[key.policy].records[key.number]
        except KeyError:
            raise UnknownVersion(f"version {key} is not stored any more", "version") from None

    def hold(self, leases: Mapping[str, Iterable[VersionKey]], now: float) -> None:
        """Take or renew leases."""
        for lease, keys in leases.items():
            self._leases[lease] = frozenset(keys), now + LEASE_S

    def release(self, leases: Iterable[str], now: float) -> None:
        """End `leases`, and those that have run out."""
        expired = [lease for lease, (_, until) in self._leases.items() if until < now]
        for lease in (*leases, *expired):
            self._leases.pop(lease, None)

    @property
    def lease_count(self) -> int:
        return len(self._leases)

    def leased(self) -> set[VersionKey]:
        return {key for keys, _ in self._leases.values() for key in keys}

    def retire(self) -> list[VersionKey]:
        """Forget the versions that nothing holds, and return them for removal from disk."""
        held = self.leased()
        for name in self.policies:
            listed = self.listed(name)
            # A start erases nothing: restored versions stay until a trainer publishes after them.
            if listed and listed[-1].run == self.run.number and listed[-1].request_id:
                held.update(record.key for record in listed[-self._keep :])
            else:
                held.update(record.key for record in listed)
            # A damaged version is left for its owner to look at, or to mend.
            held.update(record.key for record in listed if record.pinned or record.error)
        held |= {base_key(self.record(key).base) for key in self._keys() if key in held}
        retired = [key for key in self._keys() if key not in held]
        for key in retired:
            del self.policies[key.policy].records[key.number]
        return retired

    def catalog(self) -> Catalog:
        names = [name for name in self.policies if self.listed(name)]
        latest = {name: self.latest(name) if self.goes_on(name) else 0 for name in names}
        return Catalog({DEFAULT_POLICY: 0, **latest}, frozenset(self._keys()), self.usual_base())

    def _keys(self) -> list[VersionKey]:
        return [record.key for line in self.policies.values() for record in line.records.values()]
