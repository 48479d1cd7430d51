"""Rollouts for reinforcement learning on language models. This is all that a trainer imports."""

from rollgraph._async_client import AsyncClient
from rollgraph._batch import Batch, to_tensors
from rollgraph._client import Client
from rollgraph._connect import connect, connect_async
from rollgraph._shared import AsyncSharedWeights, SharedWeights
from rollgraph._start import start
from rollgraph._submit import AsyncGroupFuture, GroupFuture
from rollgraph.errors import (
    InvalidAdapter,
    InvalidRequest,
    Overloaded,
    RollgraphError,
    Unauthorized,
    Unavailable,
    UnknownSession,
    UnknownVersion,
    VersionConflict,
)
from rollgraph.types import Group, Prompt, Rollout, Score, Span, Trajectory, Verification, Version

__all__ = [
    "AsyncClient",
    "AsyncGroupFuture",
    "AsyncSharedWeights",
    "Batch",
    "Client",
    "Group",
    "GroupFuture",
    "InvalidAdapter",
    "InvalidRequest",
    "Overloaded",
    "Prompt",
    "RollgraphError",
    "Rollout",
    "Score",
    "SharedWeights",
    "Span",
    "Trajectory",
    "Unauthorized",
    "Unavailable",
    "UnknownSession",
    "UnknownVersion",
    "Verification",
    "Version",
    "VersionConflict",
    "connect",
    "connect_async",
    "start",
    "to_tensors",
]
