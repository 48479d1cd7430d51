"""The router deployment: the methods that clients and replicas call."""

import asyncio
import contextlib
import gc
import importlib
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from functools import partial
from typing import Any, NoReturn

from deployments.protocol import Commands, ReplicaInfo, ReplyStyle, Report
from deployments.router.admission.admission import Admission
from deployments.router.fleet.fleet import Fleet
from deployments.router.fleet.meter import Meter
from deployments.router.fleet.pools import first_refusal
from deployments.router.gatekeeper import Gatekeeper
from deployments.router.history.recorder import Recorder
from deployments.router.latest import LatestVersions
from deployments.router.leases import Leases
from deployments.router.scheduling.scheduler import Scheduler
from deployments.router.service import RolloutService
from deployments.router.turns import TurnRecorder
from deployments.router.verify import examined
from deployments.settings import GraphSettings
from deployments.shared_weights.step import SharedStep
from rollgraph.errors import RollgraphError, Unavailable
from rollgraph.process import imports
from rollgraph.process.log import get_logger
from rollgraph.protocol import wire
from rollgraph.protocol.history import (
    CallRequest,
    History,
    HistoryRequest,
    RolloutsPage,
    RolloutsRequest,
)
from rollgraph.protocol.status import Health, Status, VersionsStatus, ready_line
from rollgraph.protocol.summary import CallRecord
from rollgraph.transport.runtime import Runtime
from rollgraph.transport.streams import Endpoint, Streaming
from rollgraph.types import Score, Trajectory, Verification
from weights.api import Catalog, Refusal, RouterState, WeightsApi, describe_model
from weights.history.api import HistoryApi
from weights.model.info import ModelInfo, SetupError

REVIEW_S = 1.0
YOUNG_OBJECTS = 50_000  # between collections: a large call makes millions, and few cycles

logger = get_logger()


class Router(Streaming):
    """Owns the router's parts and its background tasks, and passes each call to the right part."""

    async def __init__(self, runtime: Runtime, settings: GraphSettings, *_bound: object) -> None:  # type: ignore[misc]
        """The other deployments are bound only so that Serve starts them with this one."""
        Streaming.__init__(self)
        gc.set_threshold(YOUNG_OBJECTS)
        self._settings = settings
        self._runtime = runtime
        weights = runtime.remote(wire.WEIGHTS + wire.suffix(settings.listed))
        self._weights = weights.typed(WeightsApi)
        meter = Meter()
        self._recorder = Recorder(settings, weights.typed(HistoryApi), meter)
        self._events = self._recorder.events
        self._scheduler = Scheduler(names_versions=settings.sharing != "unannounced")
        self._fleet = Fleet(settings, self._scheduler, runtime, meter, self._events)
        self._leases = Leases(self._weights, settings.adapters, self._state_to_keep)
        self._latest = LatestVersions(self._scheduler, self._fleet, self._leases)
        self._turns = TurnRecorder(settings, self._leases, self._weights)
        self._sessions = self._turns.sessions
        self._service: RolloutService | None = None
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
        await self._check_policy(request.policy)
        self._events.paused(request.policy, request.mode)
        await self._gatekeeper.pause(request.policy, request.mode)

    async def resume(self, request: wire.ResumeRequest) -> None:
        await self._check_policy(request.policy)
        if any(request.policy in (None, paused) for paused in self._scheduler.gate.pauses):
            self._events.resumed(request.policy)
        await self._gatekeeper.resume(request.policy)

    async def sleep(self, request: wire.SleepRequest) -> None:
        await self._ready()
        self._events.slept()
        await self._gatekeeper.sleep(request.mode)

    async def wake(self, _: None = None) -> None:
        await self._ready()
        if self._scheduler.gate.asleep:
            self._events.woke()
        await self._gatekeeper.wake()

    async def loan(self, request: wire.LoanRequest) -> wire.Loan:
        await self._ready()
        return await self._shared_step.loan(request.replica)

    async def begin_step(self, request: wire.StepRequest) -> None:
        await self._ready()
        await self._shared_step.begin(request)

    async def verify(self, request: wire.VerifyRequest) -> list[Verification]:
        async with examined(request, await self._ready(), self._weights) as (key, evidence):
            return await self._weights.judge(key, evidence)

    async def evidence(self, request: wire.VerifyRequest) -> wire.Evidence:
        async with examined(request, await self._ready(), self._weights) as (_, evidence):
            return evidence

    async def tokenize(self, request: wire.TokenizeRequest) -> list[int]:
        return await (await self._ready()).tokenize(request)

    async def trajectory(self, request: wire.SessionRequest) -> list[Trajectory]:
        await self._ready()
        return await self._turns.trajectories(request)

    async def close_session(self, request: wire.SessionRequest) -> None:
        await self._ready()
        await self._turns.close(request)

    async def detokenize(self, request: wire.DetokenizeRequest) -> str:
        return await asyncio.to_thread((await self._ready()).admission.detokenize, request)

    async def history(self, request: HistoryRequest) -> History:
        await self._ready()
        return self._recorder.history(request.since)

    async def past_call(self, request: CallRequest) -> list[CallRecord]:
        await self._ready()
        return self._recorder.calls.find(request.id)

    async def rollouts(self, request: RolloutsRequest) -> RolloutsPage:
        await self._ready()
        return await self._recorder.rollouts(request)

    async def save_history(self, _: None = None) -> None:
        """For whoever is about to stop the graph."""
        if self._service:
            await self._recorder.save()

    async def health(self, _: None = None) -> Health:
        if self._failure:
            return {"state": "failed", "message": self._failure}
        if self._service is None:
            return {"state": "starting", "message": "the model's files are being read"}
        state, message = self._fleet.health()
        model = self._service.admission.model
        return {
            "state": state,
            "message": message,
            "models": self._settings.listed_names,
            "model": model.name,
            "max_model_len": self._service.admission.max_model_len,
            "run": self._settings.run,
        }

    async def status(self, _: None = None) -> Status:
        weights: VersionsStatus = {"policies": self._fleet.latest, "weights": None}
        if self._service:
            with contextlib.suppress(RollgraphError, TimeoutError):  # it may be restarting
                weights = await asyncio.wait_for(self._weights.status(), 3)
        scheduler = self._scheduler
        hits = self._service.cache.hits if self._service else 0
        pauses = scheduler.gate.pauses.values()
        return {
            **await self.health(),
            **weights,
            "pools": [pool.status() for pool in self._fleet.pools.values()],
            "replicas": self._fleet.status(),
            "queued": scheduler.waiting,
            "paused": [{"policy": pause.policy, "mode": pause.mode} for pause in pauses],
            "asleep": scheduler.gate.asleep,
            "sessions": len(self._sessions),
            "totals": self._fleet.meter.totals()
            | {"moves": scheduler.moves, "cached_replies": hits},
            "router": {"pid": os.getpid()},
        }

    # For the other deployments, and Serve.

    async def describe(self) -> tuple[ModelInfo, str, ReplyStyle]:
        """The model, its chat template, and what that shows of its replies."""
        admission = (await self._ready()).admission
        return admission.model, admission.prompts.template, admission.prompts.reply_style

    async def max_rank(self) -> int | None:
        """Of an adapter that every pool can serve."""
        kinds = [kind for pool in self._fleet.pools.values() for kind in pool.kinds.values()]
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

    async def _check_policy(self, policy: str | None) -> None:
        """A mistyped name must not pause or resume nothing without a word."""
        await self._ready()
        if policy is not None and policy not in self._scheduler.gate.pauses:
            await self._weights.versions(wire.PolicyRequest(None, policy))

    def _state_to_keep(self) -> RouterState:
        refusals: dict[str, Refusal] = {
            name: partial(first_refusal, list(pool.reported.values()))
            for name, pool in self._fleet.pools.items()
            if pool.reported
        }
        return RouterState(refusals=refusals, pauses=self._scheduler.gate.pauses)

    async def _ready(self) -> RolloutService:
        await self._booted.wait()
        if self._failure:
            raise Unavailable(self._failure)
        if self._service is None:  # it crashed, and Serve will replace it
            raise wire.Disconnected(f"the router could not start: {self._crash!r}")
        return self._service

    async def _boot(self) -> None:
        try:
            await self._start_service()
        except (RollgraphError, SetupError) as error:
            self._failure = str(error)
            logger.error("cannot start: %s", error)
            return
        finally:
            self._booted.set()
        self._spawn(self._leases.watch(self._catalog_changed, self._events.weights_lost))
        self._spawn(self._turns.journal.keep_flushing(REVIEW_S))
        self._spawn(self._leases.keep_in_sync())
        self._spawn(self._latest.keep_up())
        self._spawn(self._keep_reviewing())
        self._spawn(self._recorder.keep_saving())
        if not self._settings.listed:
            await self._say_when_ready()

    async def _start_service(self) -> None:
        """Read the model, and what the last router left with the weights actor."""
        settings, fleet = self._settings, self._fleet
        # This is slow, and is done while the weights actor reads the model.
        await asyncio.to_thread(_import_tokenizers, settings.trust_remote_code)
        model, pauses = await describe_model(self._weights)
        for hold in pauses.values():
            self._scheduler.gate.close(hold)
        await asyncio.gather(self._turns.restore(), self._recorder.restore())
        admission = await asyncio.to_thread(Admission, model, settings, fleet.pools)
        fleet.note_model(model)
        self._recorder.use_tokenizer(admission.prompts.vocabulary.tokenizer)
        self._service = RolloutService(
            admission,
            settings,
            self._scheduler,
            fleet,
            self._leases,
            self._latest,
            self._turns,
            self._recorder,
        )
        self._gatekeeper = Gatekeeper(self._service)
        self._shared_step = SharedStep(settings.sharing, fleet, self._gatekeeper.closed_for_update)

    def _catalog_changed(self, catalog: Catalog) -> None:
        self._fleet.announce(catalog)
        self._recorder.catalog_changed(catalog)
        self._latest.check(self._scheduler.requests)

    async def _keep_reviewing(self) -> None:
        known_kinds = None
        while True:
            await self._fleet.review()
            kinds = [pool.reported for pool in self._fleet.pools.values()]
            if kinds != known_kinds:
                known_kinds = kinds
                self._leases.sync_soon()  # the weights actor checks adapters against them
            self._sessions.trim(time.monotonic())
            running = sum(len(replica.samples) for replica in self._fleet.replicas)
            self._recorder.note_load(self._scheduler.waiting, running)
            await asyncio.sleep(REVIEW_S)

    async def _say_when_ready(self) -> None:
        await self._fleet.until(lambda: self._fleet.health()[0] == "ready")
        url = await asyncio.to_thread(self._runtime.url)
        logger.info("%s", ready_line(await self.status(), url))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                logger.error("a task of the router crashed: %r", error, exc_info=error)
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

    async def health(self, _: None = None) -> Health:
        return {"state": "failed", "message": self._message}

    status = health

    async def describe(self) -> NoReturn:
        raise Unavailable(self._message)
