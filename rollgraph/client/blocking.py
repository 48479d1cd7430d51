"""The blocking client: an `AsyncClient` on a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import (
    AsyncGenerator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from typing import Any, Self, TypeVar

from rollgraph.client.async_client import AsyncClient, _in_order
from rollgraph.client.dynamic import MAX_DROPPED, Sampler
from rollgraph.client.submit import GroupFuture
from rollgraph.errors import Unavailable
from rollgraph.export import adapters, checkpoints
from rollgraph.export.ranks import Exported, Ranks
from rollgraph.process.forks import PerProcess, check_same_process
from rollgraph.protocol import wire
from rollgraph.protocol.history import History, RecordedRollout
from rollgraph.shared_weights.trainer import SharedWeights
from rollgraph.training.judge import judge
from rollgraph.types import (
    Group,
    PauseMode,
    Prompt,
    PromptInput,
    Score,
    Trajectory,
    Verification,
    Version,
)

T = TypeVar("T")


class _LoopThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="rollgraph", daemon=True)
        self.loop = asyncio.new_event_loop()
        self.start()

    def run(self) -> None:
        self.loop.run_forever()

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.join()
        self.loop.close()


class Client:
    """Made by `connect` or `start`. Threads may share it, and over HTTP so may forked children."""

    def __init__(self, connecting: Coroutine[Any, Any, AsyncClient]) -> None:
        self._thread = PerProcess(_LoopThread)
        self._closed = False
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._stop_loop)
        try:
            self._async = self._run(connecting)
        except BaseException:
            self._cleanup.close()
            raise
        self.url = self._async.url
        """The server's address, if it is reached over HTTP."""
        self.max_model_len = self._async.max_model_len
        """The most tokens that a prompt and its rollout can have together."""

    def generate(self, prompts: Iterable[PromptInput | Prompt], **options: Any) -> list[Group]:
        """One group of `n` rollouts per prompt, in order."""
        return self._run(_in_order(self._async.as_completed(prompts, **options)))

    def as_completed(
        self, prompts: Iterable[PromptInput | Prompt], **options: Any
    ) -> Generator[Group, None, None]:
        """Yield groups as they finish. Leaving the loop cancels the rest."""
        return self._iterate(self._async.as_completed(prompts, **options), os.getpid())

    def submit(self, prompt: PromptInput | Prompt, **options: Any) -> GroupFuture:
        """A future of one group. Submissions close in time share a call."""
        request = self._async._one_request(prompt, options)
        loop = self._thread.get().loop
        submitter = self._async._submitter.get()
        future = GroupFuture(loop)
        loop.call_soon_threadsafe(lambda: future._follow(submitter.submit(*request)))
        return future

    def continue_rollouts(self, groups: Iterable[Group], **options: Any) -> list[Group]:
        """Copies of `groups`, their unfinished rollouts continued under the latest version."""
        return self._run(self._async.continue_rollouts(groups, **options))

    def sampler(
        self,
        prompts: Iterable[PromptInput | Prompt],
        keep: Callable[[Group], object],
        *,
        in_flight: int | None = None,
        max_dropped: int = MAX_DROPPED,
        **options: Any,
    ) -> Sampler:
        """Dynamic sampling: its `take(count)` returns that many groups which `keep` accepts."""
        backlog = self._async._backlog(in_flight, max_dropped, options)
        return Sampler(backlog, prompts, keep, self._run)

    def score(
        self,
        sequences: Iterable[Sequence[int] | Group | Trajectory],
        *,
        start: int | Iterable[int] | None = None,
        **options: Any,
    ) -> list[Score]:
        """The logprobs of each list of ids from `start` on, which is 1 by default.

        Groups and trajectories get a score for each row of their batch: see `Batch.align`.
        """
        return self._run(self._async.score(sequences, start=start, **options))

    def trajectory(self, session: str, *, model: str | None = None) -> list[Trajectory]:
        """A session's finished turns: one trajectory for each branch of its history."""
        return self._run(self._async.trajectory(session, model=model))

    def close_session(self, session: str, *, model: str | None = None) -> None:
        """Forget a session, and let go of the versions that it named."""
        self._run(self._async.close_session(session, model=model))

    def publish(
        self,
        adapter: Any,
        *,
        config: Any = None,
        metadata: Mapping[str, Any] | None = None,
        expect_latest: int | None = None,
        all_ranks: bool = False,
        policy: str | None = None,
        model: str | None = None,
    ) -> int:
        """Store an adapter or full weights as the policy's next version, and return its number.

        Every request made after this returns runs on that version or a later one. With `all_ranks`,
        every rank of torch.distributed makes this call, and gets the same number or the same error.
        """

        def send(exported: Exported) -> int:
            return self._run(self._async._publish(exported, metadata, expect_latest, policy, model))

        if all_ranks:
            return Ranks(adapter, config).run(send)
        # Read on the caller's thread, whose CUDA or MLX stream has the pending updates.
        return send(checkpoints.read(adapter, config) or adapters.export(adapter, config))

    def attach(self) -> SharedWeights:
        """Open the parameters of the replica with `shared_weights`, to train them in place."""
        return SharedWeights(self._async._trainer_calls(), self._run)

    def versions(self, *, policy: str | None = None, model: str | None = None) -> list[Version]:
        """The stored versions, oldest first. Version 0, the base model, is not among them."""
        return self._run(self._async.versions(policy=policy, model=model))

    def pin(self, version: int, *, policy: str | None = None, model: str | None = None) -> None:
        """Spare a version from retention."""
        self._run(self._async.pin(version, policy=policy, model=model))

    def unpin(self, version: int, *, policy: str | None = None, model: str | None = None) -> None:
        """Let retention drop a version again."""
        self._run(self._async.unpin(version, policy=policy, model=model))

    def rollback(self, version: int, *, policy: str | None = None, model: str | None = None) -> int:
        """Publish the weights of an earlier version, 0 included, under a new number."""
        return self._run(self._async.rollback(version, policy=policy, model=model))

    def delete_policy(self, name: str, *, model: str | None = None) -> None:
        """Drop all of a policy's versions. Running rollouts finish, and no number is reused."""
        self._run(self._async.delete_policy(name, model=model))

    def pause(
        self, mode: PauseMode = "abort", policy: str | None = None, *, model: str | None = None
    ) -> None:
        """Stop generating, for the graph or one policy. New calls wait for `resume`.

        Accepted work is ended (`abort`), finished first (`wait`) or held as it is (`keep`).
        """
        self._run(self._async.pause(mode, policy, model=model))

    def resume(self, policy: str | None = None, *, model: str | None = None) -> None:
        """Lift one policy's pause, or every pause."""
        self._run(self._async.resume(policy, model=model))

    def sleep(self, mode: PauseMode = "keep", *, model: str | None = None) -> None:
        """Pause the graph, and return once its replicas have given up their memory."""
        self._run(self._async.sleep(mode, model=model))

    def wake(self, *, model: str | None = None) -> None:
        """End a sleep, and return once the replicas have the latest weights."""
        self._run(self._async.wake(model=model))

    def tokenize(self, prompt: PromptInput, **options: Any) -> list[int]:
        """The ids that `generate` would use for `prompt`."""
        return self._run(self._async.tokenize(prompt, **options))

    def detokenize(self, token_ids: Sequence[int], **options: Any) -> str:
        """The text of `token_ids`, with special tokens unless `skip_special_tokens` is set."""
        return self._run(self._async.detokenize(token_ids, **options))

    def verify(
        self,
        version: int | None = None,
        *,
        against: Any = None,
        policy: str | None = None,
        model: str | None = None,
    ) -> list[Verification]:
        """Sample on every replica, and compare with a forward pass of `against`, your own model.

        Without `against`, the graph loads a reference model of its own.
        """
        if against is None:
            return self._run(self._async.verify(version, policy=policy, model=model))
        request = self._async._verify_request(version, policy, model)
        # The model runs on the caller's thread, which has its device, its stream and its autocast.
        return judge(against, self._run(self._async._call(wire.EVIDENCE, request, model)))

    def status(self, *, model: str | None = None) -> dict[str, Any]:
        """Policies, pools, replicas and the queue, as `GET /v1/status` gives them."""
        return self._run(self._async.status(model=model))

    def history(self, *, model: str | None = None) -> History:
        """What the graph remembers of its versions, calls, events and load."""
        return self._run(self._async.history(model=model))

    def rollouts(
        self,
        version: int | None = None,
        *,
        limit: int | None = None,
        policy: str | None = None,
        model: str | None = None,
    ) -> list[RecordedRollout]:
        """The recorded rollouts of a version, oldest first: by default, of the last recorded."""
        return self._run(self._async.rollouts(version, limit=limit, policy=policy, model=model))

    def close(self) -> None:
        """Cancel unfinished calls. A graph that `start` made stops too."""
        if not self._closed:
            with self._cleanup:
                self._run(self._shut_down())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _latest(self) -> int:
        return self._run(self._async._latest())

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._closed:
            coroutine.close()
            raise Unavailable("the client was closed")
        thread = self._thread.get()
        if threading.current_thread() is thread:
            coroutine.close()
            raise RuntimeError("a blocking client method cannot be called from a future's callback")
        future = asyncio.run_coroutine_threadsafe(coroutine, thread.loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise Unavailable("the client was closed") from None
        finally:
            future.cancel()  # Ctrl-C drops the work

    def _iterate(
        self, groups: AsyncGenerator[Group, None], owner: int
    ) -> Generator[Group, None, None]:
        async def following() -> Group | None:
            check_same_process(owner, "this iterator")
            return await anext(groups, None)

        # If the loop is left early, asyncio closes `groups` as soon as it is collected.
        while (group := self._run(following())) is not None:
            yield group

    async def _shut_down(self) -> None:
        self._closed = True
        await self._async._submitter.get().close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._async.close()

    def _stop_loop(self) -> None:
        self._closed = True
        self._thread.get().stop()
