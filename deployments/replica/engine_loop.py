"""The thread that runs an engine: it drains commands, takes one step, and notes the outputs."""

import queue
import threading
import time
from collections.abc import Callable, Set
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tokenizers import Tokenizer

from deployments.backends.base import Backend, Generation, Stepper
from deployments.protocol import Assignment, Commands, Serving, WeightsState
from deployments.replica.adapter_cache import AdapterCache
from deployments.replica.context import within_context
from deployments.replica.outputs import OutputProcessor
from rollgraph.errors import PromptTooLong
from rollgraph.process.log import get_logger
from weights.adapter import CONFIGURED, VersionKey
from weights.api import WeightsApi

T = TypeVar("T")

logger = get_logger()


class EngineLoop:
    """Owns a backend and its thread. Public methods are for any thread; the rest run on its own."""

    def __init__(
        self,
        create: Callable[[], Backend],
        tokenizer: Tokenizer,
        max_sequences: int,
        weights: WeightsApi,
        report_soon: Callable[[], None],
    ) -> None:
        self.backend: Future[Backend] = Future()
        self.backend.set_running_or_notify_cancel()  # a load cannot be called off
        self.weights: WeightsState = Serving(CONFIGURED)
        self.stats: dict[str, int] = {}
        self.outputs = OutputProcessor(tokenizer, max_sequences)
        self.adapters = AdapterCache(self.backend, weights, partial(self._call, self._loaded))
        self._tokenizer = tokenizer
        self._max_sequences = max_sequences
        self._report_soon = report_soon
        self._waiting: dict[VersionKey, list[Assignment]] = {}  # for their adapters to load
        self._running: set[int] = set()  # the ids that the engine has
        self._advanced_at = time.monotonic()
        self._error: str | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[create], name="engine", daemon=True)
        self._thread.start()

    def obey(self, commands: Commands) -> None:
        self._inbox.put(partial(self._obey, commands))

    def preempt_all(self) -> Future[None]:
        return self._call(self._hand_back, self.outputs.live_ids)

    def reset_prefix_cache(self) -> Future[bool]:
        return self._call(self._engine.reset_prefix_cache)

    def change_weights(self, change: Callable[[], object], state: WeightsState) -> Future[None]:
        """Hand all work back, and call `change`, which brings the engine to `state`."""
        return self._call(self._change_weights, change, state)

    def death(self, hang_timeout_s: float) -> str | None:
        """Why the engine is of no more use, or None if it is well."""
        try:
            self._engine.check()
        except Exception as error:
            return self._error or repr(error)
        if self._running and time.monotonic() - self._advanced_at > hang_timeout_s:
            return self._error or f"its engine made no progress for {hang_timeout_s:g} s"
        return self._error

    def stop(self, timeout_s: float) -> None:
        self._inbox.put(None)
        self._thread.join(timeout_s)

    def _call(self, function: Callable[..., T], *args: object) -> Future[T]:
        """Call `function` between steps. If it raises, the engine is dead, and no result comes."""
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()
        self._inbox.put(lambda: done.set_result(function(*args)))
        return done

    def _run(self, create: Callable[[], Backend]) -> None:
        try:
            self._engine = create()
        except Exception as error:
            self.backend.set_exception(error)
            return
        self._stepper: Stepper = self._engine  # until a decoder wraps it
        self.backend.set_result(self._engine)
        try:
            while self._drain_inbox():
                self._step()
        except Exception as error:
            logger.exception("the engine died")
            self._error = repr(error)
            self._report_soon()
        finally:
            self._engine.close()

    def _drain_inbox(self) -> bool:
        """Returns once there is something to compute, or with False when the loop must stop."""
        while not self._running or not self._inbox.empty():
            if (command := self._inbox.get()) is None:
                return False
            if not self._running:
                self._advanced_at = time.monotonic()
            command()
            self._settle(trim=True)
        return True

    def _step(self) -> None:
        stats_before = self.stats
        results = self._stepper.step()
        ended = self.outputs.record(results)
        self._abort(ended)
        self._settle(trim=bool(ended))
        if results or self.stats != stats_before:
            self._advanced_at = time.monotonic()

    def _settle(self, trim: bool) -> None:
        self.stats = self._engine.stats()
        trim = trim and isinstance(self.weights, Serving)
        if (trim and self.adapters.trim(self.outputs.versions())) or self.outputs.urgent:
            self._report_soon()

    def _obey(self, commands: Commands) -> None:
        if commands.catalog:
            self.adapters.prefetch(commands.catalog)
        for assignment in commands.assignments:
            task = assignment.task
            if self.weights != Serving(assignment.base):  # the router had not heard of a change
                self.outputs.open(assignment)
                self._hand_back(set(task.ids))
            elif self.adapters.ensure(task.version):
                self.outputs.open(assignment)
                self._start(assignment)
            else:
                self.outputs.open(assignment, loading=True)
                self._waiting.setdefault(task.version, []).append(assignment)
        self._hand_back(set(commands.preempt))

    def _loaded(self, version: VersionKey, done: Future[str]) -> None:
        waiting = self._waiting.pop(version, [])
        if fault := self.adapters.finish_load(version, done):
            if not waiting:  # otherwise the router logs it
                logger.warning("%s", fault)
            ids = {id for assignment in waiting for id in assignment.task.ids}
            self.outputs.hand_back(ids, fault, unloadable=version)
            return
        self.outputs.note_loaded(version)
        self._report_soon()
        live = self.outputs.live_ids
        for assignment in waiting:  # some samples may have been preempted meanwhile
            if isinstance(task := assignment.task, Generation):
                task = replace(task, samples=[one for one in task.samples if one.id in live])
            if not live.isdisjoint(task.ids):
                self._start(replace(assignment, task=task))

    def _start(self, assignment: Assignment) -> None:
        try:
            task = within_context(assignment.task, self._engine.max_model_len)
        except PromptTooLong as error:
            self.outputs.hand_back(set(assignment.task.ids), str(error))
            return
        self._running.update(task.ids)
        if decoder := assignment.decoder:
            self._stepper = decoder.start(task, self._stepper, self._tokenizer, self._max_sequences)
        else:
            self._stepper.add(task)

    def _change_weights(self, change: Callable[[], object], state: WeightsState) -> None:
        self._hand_back(self.outputs.live_ids)
        change()
        self.weights = state
        self._report_soon()

    def _hand_back(self, ids: Set[int]) -> None:
        self._abort(self.outputs.hand_back(ids))

    def _abort(self, ids: set[int]) -> None:
        if ids := ids & self._running:
            self._stepper.abort(ids)
            self._running -= ids
