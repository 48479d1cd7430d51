"""The reply cache: the rollouts of requests that can come out only one way."""

import hashlib
from collections import OrderedDict

from deployments.router.request import Request
from rollgraph.protocol.options import Options
from rollgraph.types import Rollout
from weights.adapter import VersionKey

Key = tuple[bytes, int, VersionKey]


def key(prompt: list[int], options: Options) -> bytes | None:
    """None for a request that leaves something to chance."""
    greedy = not options.temperature and options.decoding in (None, "cot_decoding")
    if not (greedy or options.seed is not None) or options.on_update == "switch" or options.first:
        return None
    return hashlib.sha256(ascii((prompt, options.as_dict())).encode()).digest()


class ResponseCache:
    def __init__(self, capacity: int) -> None:
        self.hits = 0
        self._capacity = capacity
        self._kept: OrderedDict[Key, list[Rollout]] = OrderedDict()  # least recently used first

    def find(self, request: Request) -> list[Rollout] | None:
        found = (
            self._kept.get((request.reply_key, request.repeat, request.version))
            if request.reply_key
            else None
        )
        self.hits += found is not None
        return found

    def keep(self, request: Request) -> None:
        """`request` has ended."""
        if request.reply_key and request.completed == len(request.samples):
            self._kept[name := (request.reply_key, request.repeat, request.version)] = [
                u.rollout for u in request.samples
            ]
            self._kept.move_to_end(name)
            if len(self._kept) > self._capacity:
                self._kept.popitem(last=False)
