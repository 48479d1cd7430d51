"""The thread that owns an engine. It obeys commands between steps."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from tokenizers import Tokenizer

from deployments.backends.base import Backend, Generation, SampleError, Stepper, Token
from deployments.protocol import ASLEEP, Assignment, Commands, Progress
from deployments.replica.outputs import OutputProcessor
from rollgraph.process.log import get_logger
from weights.adapter import VersionKey, base_key
from weights.api import Catalog

IDLE_VERSIONS = 4  # kept in the engine, with their prefix caches, while no work uses them

logger = get_logger()


class EngineLoop:
    """Public methods are for any thread. The rest runs on the engine's."""

    def __init__(
        self,
        create: Callable[[], Backend],
        tokenizer: Tokenizer,
        max_sequences: int,
        load: Callable[[VersionKey], Future[None]],
        notify: Callable[[], None],
    ) -> None:
        """`load` puts a version into the backend. `notify` asks for a report."""
        self.backend: Future[Backend] = Future()
        self.backend.set_running_or_notify_cancel()  # a load cannot be called off
        self._error: str | None = None
        self.warm = False  # it has had a catalog, and loaded the latest versions
        self.versions: list[VersionKey] = []  # in the engine, least recently used first
        self.stats: dict[str, int] = {}
        self.last_reset = 0, True
        self.base = self.newest_base = 0  # the one that it has, and the highest announced
        self._load, self._notify = load, notify
        self._tokenizer = tokenizer
        self._max_sequences = max_sequences
        self._outputs, self._lock = OutputProcessor(tokenizer), threading.Lock()
        self._loading: dict[VersionKey, list[Assignment]] = {}  # and the work that waits for each
        self._faults: dict[int, tuple[str, VersionKey | None]] = {}  # unsent, by id
        self._catalog: Catalog | None = None
        self._in_engine: set[int] = set()
        self._advanced_at = time.monotonic()
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[create], name="engine", daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return bool(self._outputs)

    def death(self, hang_timeout_s: float) -> str | None:
        """Why the engine is of no more use, if it is not."""
        try:
            self._engine.check()
        except Exception as error:
            return self._error or repr(error)
        if self._in_engine and time.monotonic() - self._advanced_at > hang_timeout_s:
            return self._error or f"its engine made no progress for {hang_timeout_s:g} s"
        return self._error

    def obey(self, commands: Commands) -> None:
        self._inbox.put(partial(self._obey, commands))

    def preempt_all(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self._inbox.put(lambda: self._preempt(self._outputs.live_ids))
        self._inbox.put(partial(done.set_result, None))
        return done

    def rebase(self, base: int, change: Callable[[], object]) -> Future[None]:
        """`change` gives the idle engine `base`. If it raises, the future never ends."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self._inbox.put(partial(self._rebase, base, change))
        self._inbox.put(partial(done.set_result, None))
        return done

    def take_progress(self) -> list[Progress]:
        with self._lock:
            reports = self._outputs.take()
            for progress in reports:
                if progress.id in self._faults:
                    progress.fault, progress.unloadable = self._faults.pop(progress.id)
            return reports

    def stop(self, timeout_s: float) -> None:
        self._inbox.put(None)
        self._thread.join(timeout_s)

    def _run(self, create: Callable[[], Backend]) -> None:
        try:
            self._engine = create()
        except Exception as error:
            self.backend.set_exception(error)
            return
        self._stepper: Stepper = self._engine  # until a decoder wraps it
        self.backend.set_result(self._engine)
        try:
            while self._read_inbox():
                self._step()
        except Exception as error:
            logger.exception("the engine died")
            self._error = repr(error)
            self._notify()
        finally:
            self._engine.close()

    def _read_inbox(self) -> bool:
        """Wait until there is something to compute. False means stop."""
        while not self._in_engine or not self._inbox.empty():
            if (command := self._inbox.get()) is None:
                return False
            if not self._in_engine:
                self._advanced_at = time.monotonic()
            command()
            self._settle(tidy=True)
        return True

    def _step(self) -> None:
        results, before = self._stepper.step(), self.stats
        tokens: list[Token | SampleError] = []
        faults: dict[int, str] = {}
        for result in results:
            if isinstance(result, SampleError):
                faults.setdefault(result.id, result.message)
            elif result.id not in faults:
                tokens.append(result)
        with self._lock:
            ended = self._outputs.record(tokens)
        self._drop(ended)
        if faults:
            self._give_up(faults)
        self._settle(tidy=bool(ended or faults))
        if results or self.stats != before:
            self._advanced_at = time.monotonic()

    def _obey(self, commands: Commands) -> None:
        if commands.catalog:
            known = self._catalog.latest if self._catalog else {}
            self._catalog = commands.catalog
            self.newest_base = max(self.newest_base, commands.catalog.base)
            fresh = [(p, n) for p, n in commands.catalog.latest.items() if n and known.get(p) != n]
            for policy, number in fresh[-IDLE_VERSIONS:]:
                if (policy, number) != base_key(commands.catalog.base):
                    self._ready(VersionKey(policy, number))
        for work in commands.work:
            with self._lock:
                self._outputs.open(work)
            if work.base != self.base:  # placed by a router that had not heard of a change
                self._preempt(set(work.task.ids))
            elif self._ready(work.task.version):
                self._start(work)
            else:
                self._loading[work.task.version].append(work)
        self._preempt(set(commands.preempt))
        if commands.reset:
            self.last_reset = commands.reset, self._engine.reset_prefix_cache()
            self._notify()

    def _rebase(self, base: int, change: Callable[[], object]) -> None:
        self._preempt(self._outputs.live_ids)
        change()
        self.base = base

    def _ready(self, version: VersionKey) -> bool:
        """Whether the engine has `version`. If not, it is on its way."""
        if version in self.versions:
            self.versions = [*(other for other in self.versions if other != version), version]
        elif version.number and version not in self._loading:
            self._loading[version] = []
            self._load(version).add_done_callback(
                lambda done: self._inbox.put(partial(self._loaded, version, done))
            )
        return version not in self._loading

    def _loaded(self, version: VersionKey, done: Future[None]) -> None:
        waiting, live = self._loading.pop(version), self._outputs.live_ids
        if error := done.exception():
            message = f"version {version} could not be loaded: {error}"
            if not waiting:  # else the router logs it
                logger.warning("%s", message)
            self._give_up({id: message for work in waiting for id in work.task.ids}, version)
            return
        self.versions = [*self.versions, version]
        self._notify()
        for work in waiting:  # some may have been preempted meanwhile
            if isinstance(task := work.task, Generation):
                task = replace(task, samples=[s for s in task.samples if s.id in live])
            if live.intersection(task.ids):
                self._start(replace(work, task=task))

    def _start(self, work: Assignment) -> None:
        self._in_engine.update(work.task.ids)
        if work.decoder:
            self._stepper = work.decoder.start(
                work.task, self._stepper, self._tokenizer, self._max_sequences
            )
        else:
            self._stepper.add(work.task)

    def _preempt(self, ids: set[int]) -> None:
        with self._lock:
            ids = self._outputs.hand_back(ids)
        self._drop(ids)

    def _give_up(self, faults: dict[int, str], unloadable: VersionKey | None = None) -> None:
        """Hand work back with the cause. The router knows whether another replica can do it."""
        with self._lock:
            ids = self._outputs.hand_back(set(faults))
            self._faults |= {id: (faults[id], unloadable) for id in ids}
        self._drop(ids)

    def _drop(self, ids: set[int]) -> None:
        if ids := ids & self._in_engine:
            self._stepper.abort(ids)
            self._in_engine -= ids

    def _settle(self, tidy: bool) -> None:
        self.stats = self._engine.stats()
        if tidy and self._catalog and self.base != ASLEEP:
            self._unload_unused(self._catalog)
            if not self.warm and not self._loading:
                self.warm = True
                self._notify()
        if self._outputs.urgent:
            self._notify()

    def _unload_unused(self, catalog: Catalog) -> None:
        used = self._outputs.versions()
        idle = [version for version in self.versions if version not in used]
        worth = [version for version in idle if version in catalog.stored]
        worth.sort(key=lambda version: catalog.latest.get(version.policy) == version.number)
        for version in set(idle) - set(worth[-IDLE_VERSIONS:]):
            self._engine.unload_adapter(version)
            self.versions = [other for other in self.versions if other != version]
            self._notify()
