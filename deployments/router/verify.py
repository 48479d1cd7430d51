"""Samples on every replica, under a version and under its base, for `verify` to judge."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator

from deployments.protocol import ReplicaInfo
from deployments.router.service import RolloutService
from rollgraph.errors import RollgraphError, Unavailable
from rollgraph.protocol import wire
from rollgraph.protocol.options import Options
from rollgraph.types import Verdict, Verification
from weights.adapter import VersionKey
from weights.api import Wanted, WeightsApi

PROMPTS = ("Once upon a time", "Question: What is 17 times 3?\nAnswer:", "def mean(values):")
TOKENS = 16


@contextlib.asynccontextmanager
async def examined(
    message: wire.VerifyRequest, service: RolloutService, weights: WeightsApi
) -> AsyncIterator[tuple[VersionKey, wire.Evidence]]:
    """The version, which is leased meanwhile, and what each replica samples under it."""
    service.admission.model.check_name(message.selection.model)
    wanted = Wanted(message.selection.policy, message.selection.version, message.run)
    async with service.leases.lease([wanted]) as lease:
        if isinstance(key := lease.answers[wanted], RollgraphError):
            raise key
        yield key, await _gather_evidence(key, lease.bases[key].key, service, weights)


async def _gather_evidence(
    key: VersionKey, base: VersionKey, service: RolloutService, weights: WeightsApi
) -> wire.Evidence:
    if not (ready := service.fleet.ready_replicas()):
        raise Unavailable("there is no ready replica to verify")
    stored = await weights.stored_facts(key, {info.dtype for info in ready})
    has_adapter = bool(key.number) and key != base

    async def examine(info: ReplicaInfo) -> wire.ReplicaEvidence:
        verdict: Verdict = "rounded_away" if info.dtype in stored.rounded_away_in else "ok"
        error = None
        try:
            sampled = await _sample(service, info.id, key)
            digests = {now.id: now.digests for now in service.fleet.ready_replicas()}
            held = digests.get(info.id, {})
            # It may have these full weights from another version.
            is_held = not has_adapter and stored.digest in held.values()
            digest = stored.digest if is_held else held.get(str(key))
            on_base = await _sample(service, info.id, base) if has_adapter else sampled
        except RollgraphError as cause:
            sampled = on_base = []
            digest = None
            verdict, error = "error", str(cause)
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
        return wire.ReplicaEvidence(report, has_adapter, sampled, on_base)

    return wire.Evidence(await asyncio.gather(*map(examine, ready)), stored.sketches)


async def _sample(service: RolloutService, replica: str, key: VersionKey) -> list[wire.Sampled]:
    # With neutral options, every logprobs mode gives the same numbers.
    options = Options(
        policy=key.policy,
        version=key.number,
        max_tokens=TOKENS,
        ignore_eos=True,
        seed=0,
        priority=-(2**31),
    )
    prompts = [
        wire.PromptRequest(i, text, options, replica=replica) for i, text in enumerate(PROMPTS)
    ]
    updates = service.generate(wire.GenerateRequest(uuid.uuid4().hex, prompts))
    groups = [group async for update in updates for group in update.groups]
    samples = []
    for group in sorted(groups, key=lambda group: group.index):
        [rollout] = group.rollouts
        if rollout.finish_reason != "length":
            raise RollgraphError(rollout.error or f"it ended with {rollout.finish_reason}")
        samples.append(wire.Sampled(group.prompt_token_ids, rollout.token_ids, rollout.logprobs))
    return samples
