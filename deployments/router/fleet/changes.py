"""What the fleet tells whoever keeps the record of a run."""

from typing import Literal, Protocol

ReplicaChange = Literal["replica_ready", "replica_left", "replica_lost", "replica_failed"]


class FleetObserver(Protocol):
    def replica_changed(self, id: str, change: ReplicaChange, rollouts: int = 0) -> None:
        """`rollouts` were on it, and go on elsewhere."""

    def pool_scaled(self, name: str, wanted: int) -> None: ...
