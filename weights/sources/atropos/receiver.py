"""Publishes the LoRA tensors that a trainer broadcasts at each step, as Atropos's does."""

import asyncio
import contextlib
import hashlib
import math
import re
import sys
import time
import uuid
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayTaskError

from rollgraph.errors import InvalidAdapter, InvalidRequest, RollgraphError
from rollgraph.export.checkpoints import WRAPPERS
from rollgraph.process.log import get_logger
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.tensors import Buffer
from weights.adapter import PEFT_PREFIX
from weights.api import LOADED_BY
from weights.disk import as_unavailable
from weights.publishing.publisher import Publisher
from weights.sources.atropos.group_member import JOIN_S, Layout, Member, TrainerLeft
from weights.store.records import Record

RECEIVE_S = 60  # from a step's first broadcast to its last. New calls wait meanwhile.
# Names the run while a trainer counts on the receiver, for an actor that restarts meanwhile.
MARK_FILE = ".receiving"

logger = get_logger()


class Receiver:
    """A `WeightSource`. It owns the graph's member of a trainer's process group, and its status."""

    def __init__(self, publisher: Publisher) -> None:
        self.failure: str | None = None
        self.status: dict[str, Any] = {"active": False, "status": "not_started", "update_count": 0}
        self._settings = publisher.settings
        self._publisher = publisher
        self._publishing = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        self._mark = publisher.store.root / MARK_FILE
        if self._mark.exists() and self._mark.read_text() == self._settings.run:
            self.status["status"] = "error"
            self._fail("the collective receiver ended when the weights actor restarted")

    async def catch_up(self) -> None:
        async with self._publishing:
            pass

    def forget_failure(self) -> None:
        if self.failure:
            self.failure = None
            self._unmark_if_done()

    async def start(
        self, init_method: str, world_size: int, layout: Layout, alpha: float | None
    ) -> None:
        """Replaces any other. Returns before the group has formed: the trainer joins after that."""
        own = self._settings.collective
        if init_method not in [f"tcp://{address}" for address in own.addresses]:
            raise InvalidRequest(
                f"{init_method!r:.200} is not tcp:// and one of the setting collective.addresses",
                "init_method",
            )
        if (alpha := alpha or own.lora_alpha) is None:
            raise InvalidRequest(
                "lora_alpha is needed, since the broadcasts do not carry it: give the trainer's "
                "in this request, or in the setting collective.lora_alpha",
                "lora_alpha",
            )
        if own.device is None and _node_has_gpus():
            raise InvalidRequest(
                "the setting collective.device is needed on a head node with GPUs: cuda:N for "
                "NCCL, on a GPU other than the trainer's, or cpu for Gloo"
            )
        size = 4 * sum(math.prod(shape) for shape, _ in layout.values())
        if size > self._settings.max_adapter_bytes:
            raise InvalidAdapter("the adapter is over max_adapter_mb")
        config = _config(layout, alpha)
        zeros = {name: np.broadcast_to(np.float32(0), shape) for name, (shape, _) in layout.items()}
        await asyncio.to_thread(self._publisher.lora.check, config, zeros)
        with as_unavailable("state_dir cannot be used"):
            await asyncio.to_thread(self._mark.write_text, self._settings.run)
        if self._task:
            self._task.cancel()
        self.failure = None
        self.status = {"update_count": 0, "last_update_time": None, "num_params": len(layout)}
        self.status |= {"active": True, "status": "connecting", "message": f"joining {init_method}"}
        self._task = asyncio.create_task(self._run(init_method, world_size, layout, config))

    def stop(self) -> None:
        if self._task and self._task.cancel():
            self.status |= {"active": False, "status": "disconnected"}
            self._unmark_if_done()

    def _fail(self, cause: str) -> None:
        self.failure = self.status["error"] = cause
        logger.error("%s", cause)

    def _unmark_if_done(self) -> None:
        if not (self.status["active"] or self.failure):
            with contextlib.suppress(OSError):
                self._mark.unlink()

    async def _run(
        self, init_method: str, world_size: int, layout: Layout, config: dict[str, Any]
    ) -> None:
        member: Any = (
            ray.remote(Member)
            .options(
                num_cpus=0,
                label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
                # It reserves no GPU, since the replicas have them all, but must see one.
                runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
            )
            .remote()
        )
        try:
            async with asyncio.timeout(JOIN_S):
                device = self._settings.collective.device or "cpu"
                await member.join.remote(init_method, world_size, device)
            self.status["status"] = "connected"
            del self.status["message"]
            await self._follow(member, layout, config)
            self.status |= {"active": False, "status": "disconnected"}
        except Exception as error:  # Whatever ends the receiver, its trainer must hear of it.
            cause = error.cause if isinstance(error, RayTaskError) else error
            message = str(cause).partition("\n")[0] or "the trainer did not answer in time"
            self.status |= {"active": False, "status": "error", "error": message}
            if isinstance(cause, TrainerLeft):
                logger.warning("the trainer has left the collective: %s", message)
            else:
                self._fail(f"the collective receiver has stopped: {message}")
        finally:
            ray.kill(member)
        self._unmark_if_done()

    async def _follow(self, member: Any, layout: Layout, config: dict[str, Any]) -> None:
        published = None
        while (step := await member.next_step.remote()) is not None:
            # Taken at the first broadcast, so that the trainer reads its own writes: NCCL's
            # sender goes on before its tensors have arrived.
            async with self._publishing:
                self.status["step"] = step
                async with asyncio.timeout(RECEIVE_S):
                    tensors = await member.receive.remote(layout)
                contents = step, hashlib.sha256(tensors).digest()
                try:
                    if contents != published:  # A trainer may send its last step again.
                        await self._publish(step, config, tensors)
                except RollgraphError as error:
                    self._fail(f"the broadcast of step {step} was refused: {error}")
                else:
                    published = contents
                    self.failure = None
                    self.status.pop("error", None)

    async def _publish(self, step: int, config: dict[str, Any], tensors: Buffer) -> None:
        head = None, DEFAULT_POLICY, uuid.uuid4().hex, {"step": step}, None
        version = await self._publisher.publish(wire.PublishRequest(*head, config, tensors))
        self.status["update_count"] += 1
        self.status |= {"last_update_time": time.time(), "version": version}


def _node_has_gpus() -> bool:
    if sys.platform == "darwin":  # Ray counts a Mac as a GPU, but NCCL does not run there.
        return False
    here = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == here and node["Resources"].get("GPU") for node in ray.nodes())


def _config(layout: Layout, alpha: float) -> dict[str, Any]:
    """The trainer sends no config. The shapes give the modules and their ranks."""
    ranks = {
        WRAPPERS.sub("", name).removeprefix(PEFT_PREFIX).partition(".lora_A.")[0]: shape[0]
        for name, (shape, _) in layout.items()
        if ".lora_A." in name and shape
    }
    if not ranks:
        raise InvalidAdapter("param_names has no lora_A: only LoRA tensors can be received")
    usual = max(ranks.values())
    others = {re.escape(module): rank for module, rank in ranks.items() if rank != usual}
    return {"r": usual, "rank_pattern": others, "lora_alpha": alpha, "target_modules": list(ranks)}


def is_trainers_step(record: Record) -> bool:
    """Its trainer also loads adapters by vLLM's route, as others do. Only their names tell."""
    return LOADED_BY in record.metadata and bool(re.fullmatch(r"step_\d+|final", record.key.policy))
