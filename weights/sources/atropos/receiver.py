"""Publishes the LoRA tensors that a trainer broadcasts at each step, as Atropos's does."""

import asyncio
import contextlib
import hashlib
import math
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayTaskError

from rollgraph.errors import InvalidAdapter, InvalidRequest, RollgraphError
from rollgraph.export.checkpoints import WRAPPERS
from rollgraph.process.log import get_logger
from rollgraph.protocol import wire
from rollgraph.protocol.options import DEFAULT_POLICY
from rollgraph.protocol.tensors import Array
from weights.adapter import PEFT_PREFIX
from weights.config import Settings
from weights.sources.atropos.group_member import JOIN_S, Layout, Member, TrainerLeft
from weights.store.shelf import on_disk

CONFIRM_S = 10  # new calls wait meanwhile
# Names the run while a trainer counts on the receiver, for an actor that restarts meanwhile.
MARK_FILE = ".receiving"

logger = get_logger()


class Receiver:
    """A broadcast has no reply. So `failure` says why the trainer's weights are not the latest."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        check: Callable[[Mapping[str, Any], Mapping[str, Array]], object],
        publish: Callable[[wire.PublishRequest], Awaitable[int]],
    ) -> None:
        self.status: dict[str, Any] = {"active": False, "status": "not_started", "update_count": 0}
        self.publishing = asyncio.Lock()
        self._settings, self._check, self._publish = settings, check, publish
        self._task: asyncio.Task[None] | None = None
        self._mark = folder / MARK_FILE
        self.failure: str | None = None
        if self._mark.exists() and self._mark.read_text() == settings.run:
            self.status["status"] = "error"
            self._fail(
                self.status, "the collective receiver ended when the weights actor restarted"
            )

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
        size = 4 * sum(math.prod(shape) for shape, _ in layout.values())
        if size > self._settings.max_adapter_bytes:
            raise InvalidAdapter("the adapter is over max_adapter_mb")
        config = _config(layout, alpha)
        zeros = {name: np.broadcast_to(np.float32(0), shape) for name, (shape, _) in layout.items()}
        await asyncio.to_thread(self._check, config, zeros)
        await on_disk(self._mark.write_text, self._settings.run, failure="state_dir cannot be used")
        if self._task:
            self._task.cancel()
        self.failure = None
        self.status = {"update_count": 0, "last_update_time": None, "num_params": len(layout)}
        status = self.status
        status |= {"active": True, "status": "connecting", "message": f"joining {init_method}"}
        self._task = asyncio.create_task(self._run(status, init_method, world_size, layout, config))

    def stop(self) -> None:
        if self._task and self._task.cancel():
            self.status |= {"active": False, "status": "disconnected"}
            self._unmark_if_done()

    def forget_failure(self) -> None:
        """The default policy has been given weights in another way."""
        if self.failure:
            self.failure = None
            self._unmark_if_done()

    def _fail(self, status: dict[str, Any], cause: str) -> None:
        self.failure = status["error"] = cause
        logger.error("%s", cause)

    def _unmark_if_done(self) -> None:
        if not (self.status["active"] or self.failure):
            with contextlib.suppress(OSError):
                self._mark.unlink()

    async def _run(
        self,
        status: dict[str, Any],
        init_method: str,
        world_size: int,
        layout: Layout,
        config: dict[str, Any],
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
                await member.join.remote(init_method, world_size, self._settings.collective.device)
            status["status"] = "connected"
            del status["message"]
            await self._follow(member, status, layout, config)
            status |= {"active": False, "status": "disconnected"}
        except Exception as error:  # Whatever ends the receiver, its trainer must hear of it.
            cause = error.cause if isinstance(error, RayTaskError) else error
            message = str(cause).partition("\n")[0] or "the trainer did not answer in time"
            status |= {"active": False, "status": "error", "error": message}
            if isinstance(cause, TrainerLeft):
                logger.warning("the trainer has left the collective: %s", message)
            else:
                self._fail(status, f"the collective receiver has stopped: {message}")
        finally:
            ray.kill(member)
        self._unmark_if_done()

    async def _follow(
        self, member: Any, status: dict[str, Any], layout: Layout, config: dict[str, Any]
    ) -> None:
        last = None
        while update := await member.receive.remote(layout):
            step, tensors = update
            # From before the trainer's last broadcast returns, so that it reads its own writes.
            async with self.publishing:
                async with asyncio.timeout(CONFIRM_S):
                    await member.confirm.remote()
                if (contents := (step, hashlib.sha256(tensors).digest())) == last:
                    self.failure = None
                    status.pop("error", None)
                    continue  # a trainer may send its last step again
                head = None, DEFAULT_POLICY, uuid.uuid4().hex, {"step": step}, None
                try:
                    version = await self._publish(wire.PublishRequest(*head, config, tensors))
                except RollgraphError as error:
                    self._fail(status, f"the broadcast of step {step} was refused: {error}")
                    continue
                last, self.failure = contents, None
                status.pop("error", None)
                status["update_count"] += 1
                status |= {"last_update_time": time.time(), "version": version}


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
