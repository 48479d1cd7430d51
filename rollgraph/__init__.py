"""Rollouts for reinforcement learning on language models. This is all that a trainer imports."""

from rollgraph.client.async_client import AsyncClient
from rollgraph.client.blocking import Client
from rollgraph.client.connect import connect, connect_async
from rollgraph.client.dynamic import AsyncSampler, Sampler
from rollgraph.client.start import start
from rollgraph.client.submit import AsyncGroupFuture, GroupFuture
from rollgraph.errors import (
    InvalidAdapter,
    InvalidRequest,
    Overloaded,
    PromptTooLong,
    RollgraphError,
    Unauthorized,
    Unavailable,
    UnknownSession,
    UnknownVersion,
    VersionConflict,
)
from rollgraph.protocol.history import History, RecordedRollout
from rollgraph.protocol.summary import Summary, summarize
from rollgraph.shared_weights.trainer import AsyncSharedWeights, SharedWeights
from rollgraph.timings import Timings
from rollgraph.training.batch import Batch, to_tensors
from rollgraph.training.replay import replay_routing
from rollgraph.types import (
    Group,
    Prompt,
    Rollout,
    Score,
    Span,
    Trajectory,
    Turn,
    Verification,
    Version,
)

__all__ = [
    "AsyncClient",
    "AsyncGroupFuture",
    "AsyncSampler",
    "AsyncSharedWeights",
    "Batch",
    "Client",
    "Group",
    "GroupFuture",
    "History",
    "InvalidAdapter",
    "InvalidRequest",
    "Overloaded",
    "Prompt",
    "PromptTooLong",
    "RecordedRollout",
    "RollgraphError",
    "Rollout",
    "Sampler",
    "Score",
    "SharedWeights",
    "Span",
    "Summary",
    "Timings",
    "Trajectory",
    "Turn",
    "Unauthorized",
    "Unavailable",
    "UnknownSession",
    "UnknownVersion",
    "Verification",
    "Version",
    "VersionConflict",
    "connect",
    "connect_async",
    "replay_routing",
    "start",
    "summarize",
    "to_tensors",
]
