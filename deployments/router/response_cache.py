"""Keeps the rollouts of requests that can come out only one way, to answer them again."""

import hashlib

from cachetools import LRUCache

from deployments.router.request import GenerateSpec, Request
from rollgraph.protocol.options import Options
from rollgraph.types import Rollout
from weights.adapter import VersionKey


def key(prompt: list[int], options: Options, repeat: int) -> bytes | None:
    """None for a request that leaves something to chance."""
    greedy = not options.temperature and options.decoding in (None, "cot_decoding")
    if not (greedy or options.seed is not None) or options.on_update == "switch" or options.first:
        return None
    return hashlib.sha256(ascii((prompt, options.model_dump(), repeat)).encode()).digest()


class ResponseCache:
    """Owns the most recently used responses, by their key and version."""

    def __init__(self, capacity: int) -> None:
        self.hits = 0
        self._kept: LRUCache[tuple[bytes, VersionKey], list[Rollout]] = LRUCache(capacity)

    def find(self, request: Request) -> list[Rollout] | None:
        if not (isinstance(request.spec, GenerateSpec) and request.spec.cache_key):
            return None
        found = self._kept.get((request.spec.cache_key, request.version))
        self.hits += found is not None
        return found

    def keep(self, request: Request) -> None:
        """`request` has ended. It is kept only if none of its samples was cut short."""
        spec = request.spec
        if (
            isinstance(spec, GenerateSpec)
            and spec.cache_key
            and request.completed == spec.options.n
        ):
            rollouts = [sample.rollout for sample in request.samples]
            self._kept[spec.cache_key, request.version] = rollouts
