"""What the router tells whoever keeps the record of a run."""

from typing import Protocol

from deployments.router.request import GenerateSpec
from rollgraph.errors import RollgraphError
from rollgraph.protocol.summary import CallRecord
from rollgraph.types import Group
from weights.adapter import VersionKey


class Observer(Protocol):
    """Called on the router's event loop, so it must be quick. It may not change its arguments."""

    def group_ended(
        self, call_id: str, spec: GenerateSpec, group: Group, version: VersionKey, /
    ) -> None:
        """Whether or not its caller is still there. `version` is the last that it was given."""

    def call_ended(self, record: CallRecord, /) -> None:
        """For each call in which a group has ended."""

    def failed(self, error: RollgraphError, /) -> None:
        """A call or a submitted prompt was refused, or has failed. The message may quote it."""
