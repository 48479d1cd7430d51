"""`verify`: samples on every replica, and compares with an independent forward pass."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from deployments.messages import ReplicaInfo
from rollgraph._options import Options
from rollgraph._runtime import Remote
from rollgraph._wire import PromptRequest
from rollgraph.errors import RollgraphError
from rollgraph.types import Group, Verdict, Verification
from weights.adapter import VersionKey

PROMPTS = ("Once upon a time", "Question: What is 17 times 3?\nAnswer:", "def mean(values):")
TOKENS = 16
FLOAT32_GAP = 1e-3
# A replica's mean gap on the base model measures its rounding, up to these limits.
MAX_ROUNDING, MAX_APPROXIMATION = 0.1, 1.0
MARGIN = 2.5

Generate = Callable[[list[PromptRequest]], Awaitable[list[Group]]]


@dataclass
class _Gaps:
    """Token by token: how far sampled logprobs are from the base model's and the version's."""

    base: list[float] = field(default_factory=list)
    version: list[float] = field(default_factory=list)


async def verify(
    key: VersionKey,
    base_key: VersionKey,
    replicas: Callable[[], list[ReplicaInfo]],
    generate: Generate,
    weights: Remote,
) -> list[Verification]:
    async def sample(replica: str, version: VersionKey) -> list[Group]:
        # With neutral options, every logprobs mode gives the same numbers.
        options = Options(
            policy=version.policy,
            version=version.number,
            max_tokens=TOKENS,
            ignore_eos=True,
            seed=0,
            priority=-(2**31),
        )
        groups = await generate(
            [PromptRequest(i, p, options, replica=replica) for i, p in enumerate(PROMPTS)]
        )
        if error := next((g.rollouts[0].error for g in groups if g.rollouts[0].error), None):
            raise RollgraphError(error)
        return groups

    ready = replicas()
    trials = [(info.id, version) for info in ready for version in {base_key, key}]
    outcomes = await asyncio.gather(*(sample(*trial) for trial in trials), return_exceptions=True)
    digests = {info.id: info.digests.get(str(key)) for info in replicas()}
    errors = {
        t[0]: o for t, o in zip(trials, outcomes, strict=True) if isinstance(o, BaseException)
    }
    sampled = [
        (t, g) for t, o in zip(trials, outcomes, strict=True) if isinstance(o, list) for g in o
    ]
    pairs = [(group.prompt_token_ids, group.rollouts[0].token_ids) for _, group in sampled]
    stored_digest, base, adapted = await weights.call("reference", key, pairs)
    gaps = {trial: _Gaps() for trial in trials}
    for (trial, group), plain, right in zip(sampled, base, adapted, strict=True):
        got = group.rollouts[0].logprobs
        gaps[trial].base += (abs(a - b) for a, b in zip(got, plain, strict=True))
        gaps[trial].version += (abs(a - b) for a, b in zip(got, right, strict=True))

    results = []
    for info in ready:
        own, digest = gaps[info.id, key], digests.get(info.id)
        verdict: Verdict = "error"
        if info.id not in errors:
            verdict = _judge(info, own, rounding=statistics.mean(gaps[info.id, base_key].base))
        if verdict == "ok" and digest not in (None, stored_digest):
            verdict = "wrong_weights"
        results.append(
            Verification(
                replica=info.id,
                pool=info.pool,
                backend=info.backend,
                dtype=str(info.dtype),
                approximate=info.approximate,
                version=key.number,
                digest=digest,
                mean_gap=statistics.mean(own.version) if own.version else None,
                max_gap=max(own.version, default=None),
                verdict=verdict,
                error=str(errors[info.id]) if info.id in errors else None,
            )
        )
    return results


def _judge(info: ReplicaInfo, gaps: _Gaps, rounding: float) -> Verdict:
    def close(values: list[float]) -> bool:
        if info.dtype == "float32" and not info.approximate:
            return max(values) < FLOAT32_GAP
        limit = MAX_APPROXIMATION if info.approximate else MAX_ROUNDING
        return statistics.mean(values) < MARGIN * min(rounding, limit) + FLOAT32_GAP

    # Rounding may hide a small adapter, but it does not favour the base model by half.
    nearer_base = 2 * statistics.mean(gaps.base) < statistics.mean(gaps.version)
    if (
        close(gaps.base)
        and (nearer_base or not close(gaps.version))
        and max(gaps.version) >= FLOAT32_GAP
    ):
        return "adapter_missing"
    return "ok" if close(gaps.version) else "wrong_weights"
