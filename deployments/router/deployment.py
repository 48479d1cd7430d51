"""The router deployment: the methods that clients and replicas call."""

import asyncio
import contextlib
import gc
import importlib
import os
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from functools import partial
from typing import Any, NoReturn

from deployments.protocol import Commands, ReplicaInfo, Report
from deployments.router.admission.admission import Admission
from deployments.router.fleet.fleet import Fleet
from deployments.router.fleet.pools import first_refusal
from deployments.router.leases import Leases
from deployments.router.scheduling.scheduler import Scheduler
from deployments.router.service import RolloutService
from deployments.router.sessions.sessions import Session, Sessions
from deployments.router.verify import gather_evidence
from deployments.settings import GraphSettings
from deployments.shared_weights.step import SharedStep
from rollgraph.errors import RollgraphError, Unavailable
from rollgraph.process import imports
from rollgraph.process.log import get_logger
from rollgraph.protocol import wire
from rollgraph.transport.base import retrying
from rollgraph.transport.runtime import Runtime
from rollgraph.transport.streams import Endpoint, Streaming
from rollgraph.types import Group, Score, Trajectory, Verification
from weights.adapter import VersionKey, base_key
from weights.api import Catalog, Refusal, RouterState, Wanted, WeightsApi, describe_model
from weights.model.info import ModelInfo, SetupError

REVIEW_S = 1.0
YOUNG_OBJECTS = 50_000  # between collections: a large call makes millions, and few cycles

logger = get_logger()


class Router(Streaming):
    async def __init__(self, runtime: Runtime, settings: GraphSettings, *_bound: object) -> None:  # type: ignore[misc]
        """The other deployments are bound only so that Serve starts them with this one."""
        Streaming.__init__(self)
        gc.set_threshold(YOUNG_OBJECTS)
        self._settings = settings
        self._runtime = runtime
        self._weights = runtime.remote(wire.WEIGHTS + wire.suffix(settings.listed)).typed(
            WeightsApi
        )
        self._scheduler = Scheduler(names_versions=settings.sharing != "unannounced")
        self._fleet = Fleet(settings, self._scheduler, runtime)
        self._leases = Leases(self._weights, self._state_to_keep)
        self._sessions = Sessions(settings, self._session_changed)
        self._rollouts: RolloutService | None = None
        self._failure: str | None = None
        self._booted = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._crash: BaseException | None = None
        self._spawn(self._boot())

    # For clients.

    async def generate(self, request: wire.GenerateRequest) -> AsyncIterator[wire.Update]:
        async with contextlib.aclosing((await self._ready()).generate(request)) as updates:
            async for update in updates:
                yield update

    async def score(self, request: wire.ScoreRequest) -> AsyncIterator[list[Score]]:
        yield await (await self._ready()).score(request)

    async def abort(self, request: wire.AbortRequest) -> None:
        (await self._ready()).abort(request)

    async def pause(self, request: wire.PauseRequest) -> None:
        rollouts = await self._ready()
        await self._check_policy(request.policy)
        await rollouts.pause(request.policy, request.mode)

    async def resume(self, request: wire.ResumeRequest) -> None:
        rollouts = await self._ready()
        await self._check_policy(request.policy)
        await rollouts.resume(request.policy)

    async def sleep(self, request: wire.SleepRequest) -> None:
        await (await self._ready()).sleep(request.mode)

    async def wake(self, _: None = None) -> None:
        await (await self._ready()).sleep(None)

    async def loan(self, request: wire.LoanRequest) -> wire.Loan:
        await self._ready()
        return await self._shared_step.loan(request.replica)

    async def begin_step(self, request: wire.StepRequest) -> None:
        await self._ready()
        await self._shared_step.begin(request)

    async def verify(self, request: wire.VerifyRequest) -> list[Verification]:
        async with self._examined(request) as (key, evidence):
            return await self._weights.judge(key, evidence)

    async def evidence(self, request: wire.VerifyRequest) -> wire.Evidence:
        async with self._examined(request) as (_, evidence):
            return evidence

    async def tokenize(self, request: wire.TokenizeRequest) -> list[int]:
        return await asyncio.to_thread((await self._ready()).admission.tokenize, request)

    async def trajectory(self, request: wire.SessionRequest) -> list[Trajectory]:
        await self._ready()
        self._sessions.check_access(request.name, request.restricted)
        return self._sessions.trajectories(request.name)

    async def close_session(self, request: wire.SessionRequest) -> None:
        await self._ready()
        self._sessions.check_access(request.name, request.restricted)
        self._sessions.close(request.name)

    async def detokenize(self, request: wire.DetokenizeRequest) -> str:
        admission = (await self._ready()).admission
        skip = admission.selected(request.options).skip_special_tokens
        return await asyncio.to_thread(admission.prompts.decode, request.token_ids, skip)

    async def health(self, _: None = None) -> dict[str, Any]:
        if self._failure:
            return {"state": "failed", "message": self._failure}
        if self._rollouts is None:
            return {"state": "starting", "message": "the model's files are being read"}
        (state, message), model = self._fleet.health(), self._rollouts.admission.model
        facts = {
            "model": model.name,
            "max_model_len": model.max_model_len,
            "run": self._settings.run,
        }
        return {"state": state, "message": message, **facts, "models": self._settings.listed_names}

    async def status(self, _: None = None) -> dict[str, Any]:
        weights: dict[str, Any] = {"policies": self._fleet.latest, "weights": None}
        if self._rollouts:
            with contextlib.suppress(RollgraphError, TimeoutError):  # it may be restarting
                weights = await asyncio.wait_for(self._weights.status(), 3)
        scheduler = self._scheduler
        hits = self._rollouts.replies.hits if self._rollouts else 0
        running = sum(len(replica.samples) for replica in scheduler.replicas.values())
        return {
            **await self.health(),
            **weights,
            **self._fleet.status(),
            "queued": scheduler.unfinished - running,
            "paused": [{"policy": p, "mode": pause.mode} for p, pause in scheduler.pauses.items()],
            "asleep": scheduler.asleep,
            "sessions": len(self._sessions),
            "totals": self._fleet.meter.totals()
            | {"moves": scheduler.moves, "cached_replies": hits},
            "router": {"pid": os.getpid()},
        }

    # For the other deployments, and Serve.

    async def describe(self) -> tuple[ModelInfo, str]:
        """The model and its chat template."""
        admission = (await self._ready()).admission
        return admission.model, admission.prompts.template

    async def max_rank(self) -> int | None:
        """Of an adapter that every pool can serve."""
        kinds = [kind for pool in self._fleet.pools.values() for kind in pool.kinds().values()]
        return min((kind.max_rank for kind in kinds if kind.max_rank), default=None)

    async def abort_named(self, names: list[str] | None) -> int:
        return (await self._ready()).abort_named(names)

    async def reset_prefix_caches(self) -> bool:
        return await self._fleet.reset_prefix_caches()

    def attach(self, connection_id: str, info: ReplicaInfo) -> AsyncGenerator[Commands, None]:
        return self._fleet.attach(connection_id, info)

    async def report(self, report: Report) -> bool:
        return self._fleet.report(report)

    async def check_health(self) -> None:
        if self._crash:
            raise RuntimeError("a task of the router crashed") from self._crash

    @contextlib.asynccontextmanager
    async def _examined(
        self, request: wire.VerifyRequest
    ) -> AsyncIterator[tuple[VersionKey, wire.Evidence]]:
        """The version, which is leased meanwhile, and what each replica samples under it."""
        selection, holder = request.selection, object()
        rollouts = await self._ready(selection.model)

        async def generate(prompts: list[wire.PromptRequest]) -> list[Group]:
            updates = rollouts.generate(wire.GenerateRequest(uuid.uuid4().hex, prompts))
            return [group async for update in updates for group in update.groups]

        wanted = Wanted(selection.policy, selection.version, request.run)
        key = (await self._leases.resolve({holder: wanted}))[holder]
        try:
            if isinstance(key, RollgraphError):
                raise key
            replicas = self._fleet.ready_replicas
            if not replicas():
                raise Unavailable("there is no ready replica to verify")
            base = base_key(self._leases.base_of(holder, key))
            yield key, await gather_evidence(key, base, replicas, generate, self._weights)
        finally:
            self._leases.release(holder)

    async def _check_policy(self, policy: str | None) -> None:
        """A mistyped name must not pause or resume nothing without a word."""
        if policy is not None and policy not in self._scheduler.pauses:
            await self._weights.versions(wire.PolicyRequest(None, policy))

    def _state_to_keep(self) -> RouterState:
        refusals: dict[str, Refusal] = {
            name: partial(first_refusal, list(pool.reported.values()))
            for name, pool in self._fleet.pools.items()
            if pool.reported
        }
        return RouterState(refusals=refusals, pauses=dict(self._scheduler.pauses))

    def _session_changed(self, session: Session, is_open: bool) -> None:
        for version in () if is_open else session.holds:
            self._leases.release((session, version))
        self._leases.note_session(session.name, self._sessions.is_known(session.name))

    async def _ready(self, model: str | None = None) -> RolloutService:
        await self._booted.wait()
        if self._failure:
            raise Unavailable(self._failure)
        if self._rollouts is None:  # it crashed, and Serve will replace it
            raise wire.Disconnected(f"the router could not start: {self._crash!r}")
        self._rollouts.admission.model.check_name(model)
        return self._rollouts

    async def _boot(self) -> None:
        settings, fleet, sessions = self._settings, self._fleet, self._sessions
        try:
            # Slow, and done while the weights actor reads the model.
            await asyncio.to_thread(_import_tokenizers, settings.trust_remote_code)
            model, self._scheduler.pauses = await describe_model(self._weights)
            admission = await asyncio.to_thread(Admission, model, settings, fleet.pools, sessions)
            lost = await retrying(self._weights.sessions)
            sessions.note_lost(lost, "the router restarted; close it to use its name again")
            rollouts = RolloutService(
                admission, settings, self._scheduler, fleet, self._leases, sessions
            )
            self._shared_step = SharedStep(settings.sharing, fleet, rollouts.held)
            self._rollouts, fleet.fingerprint = rollouts, model.fingerprint
        except (RollgraphError, SetupError) as error:
            self._failure = str(error)
            logger.error("cannot start: %s", error)
            return
        finally:
            self._booted.set()

        def catalog_changed(catalog: Catalog) -> None:
            fleet.announce(catalog)
            rollouts.notice_updates()

        self._spawn(self._leases.watch(catalog_changed, lambda: sessions.names))
        self._spawn(self._leases.keep_in_sync())
        self._spawn(rollouts.keep_following())
        if not settings.listed:
            self._spawn(self._say_when_ready(model))
        kinds = None
        while True:
            await fleet.review()
            if kinds != (kinds := [pool.reported for pool in fleet.pools.values()]):
                self._leases.sync_soon()  # the weights actor checks adapters against them
            sessions.trim(time.monotonic())
            await asyncio.sleep(REVIEW_S)

    async def _say_when_ready(self, model: ModelInfo) -> None:
        await self._fleet.until(lambda: self._fleet.health()[0] == "ready")
        url = await asyncio.to_thread(self._runtime.url)
        logger.info("%s is ready%s", model.name, f" at {url}" if url else "")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                logger.error("a task of the router crashed", exc_info=error)
                self._crash = error

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)


@imports.for_good()
def _import_tokenizers(with_own_code: bool) -> None:
    with contextlib.nullcontext() if with_own_code else imports.without_torch():
        importlib.import_module("transformers.models.auto.tokenization_auto")


class Unstartable(Endpoint):
    """Stands in for the router when the config is wrong, so that callers are told why."""

    def __init__(self, message: str) -> None:
        self._message = message
        logger.error("cannot start: %s", message)

    async def health(self, _: None = None) -> dict[str, Any]:
        return {"state": "failed", "message": self._message}

    status = health

    async def describe(self) -> NoReturn:
        raise Unavailable(self._message)
