"""Samples on every replica, under a version and under its base, for `verify` to judge."""

import asyncio
from collections.abc import Awaitable, Callable

from deployments.protocol import ReplicaInfo
from rollgraph.errors import RollgraphError
from rollgraph.protocol.options import Options
from rollgraph.protocol.wire import Evidence, PromptRequest, ReplicaEvidence, Sampled
from rollgraph.types import Group, Verdict, Verification
from weights.adapter import VersionKey
from weights.api import StoredFacts, WeightsApi

PROMPTS = ("Once upon a time", "Question: What is 17 times 3?\nAnswer:", "def mean(values):")
TOKENS = 16

Generate = Callable[[list[PromptRequest]], Awaitable[list[Group]]]


async def gather_evidence(
    key: VersionKey,
    base_key: VersionKey,
    replicas: Callable[[], list[ReplicaInfo]],
    generate: Generate,
    weights: WeightsApi,
) -> Evidence:
    ready = replicas()
    stored: StoredFacts = await weights.stored_facts(key, {info.dtype for info in ready})
    has_adapter = bool(key.number) and key != base_key

    async def sample(replica: str, version: VersionKey) -> list[Sampled]:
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
            [PromptRequest(i, text, options, replica=replica) for i, text in enumerate(PROMPTS)]
        )
        samples = []
        for group in sorted(groups, key=lambda group: group.index):
            [rollout] = group.rollouts
            if rollout.finish_reason != "length":
                raise RollgraphError(rollout.error or f"it ended with {rollout.finish_reason}")
            samples.append(Sampled(group.prompt_token_ids, rollout.token_ids, rollout.logprobs))
        return samples

    async def examine(info: ReplicaInfo) -> ReplicaEvidence:
        verdict: Verdict = "rounded_away" if info.dtype in stored.rounded_away_in else "ok"
        error = None
        try:
            version = await sample(info.id, key)
            digest = next((r.digests.get(str(key)) for r in replicas() if r.id == info.id), None)
            base = await sample(info.id, base_key) if has_adapter else version
        except RollgraphError as cause:
            version, base, digest, verdict, error = [], [], None, "error", str(cause)
        report = Verification(
            replica=info.id,
            pool=info.pool,
            backend=info.backend,
            dtype=str(info.dtype),
            approximate=info.approximate,
            version=key.number,
            digest=digest,
            mean_gap=None,
            max_gap=None,
            verdict=verdict if digest in (None, stored.digest) else "wrong_weights",
            error=error,
        )
        return ReplicaEvidence(report, has_adapter, version, base)

    return Evidence(await asyncio.gather(*map(examine, ready)), stored.sketches)
