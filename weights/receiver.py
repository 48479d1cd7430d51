"""Publishes the LoRA tensors that a trainer broadcasts at each step, as Atropos's does."""

import asyncio
import hashlib
import math
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from rollgraph import _wire
from rollgraph._checkpoints import WRAPPERS
from rollgraph._options import DEFAULT_POLICY
from rollgraph._tensors import Array
from rollgraph.errors import InvalidAdapter, InvalidRequest, RollgraphError
from weights.adapter import PEFT_PREFIX
from weights.group_member import JOIN_S, Layout, Member
from weights.interface import Settings
from weights.log import get_logger

CONFIRM_S = 10  # new calls wait meanwhile

logger = get_logger()


class Receiver:
    def __init__(
        self,
        settings: Settings,
        check: Callable[[Mapping[str, Any], Mapping[str, Array]], object],
        publish: Callable[[_wire.PublishRequest], Awaitable[int]],
    ) -> None:
        self.status: dict[str, Any] = {"active": False, "status": "not_started", "update_count": 0}
        self.publishing = asyncio.Lock()
        self._settings, self._check, self._publish = settings, check, publish
        self._task: asyncio.Task[None] | None = None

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
        size = 4 * sum(math.prod(shape) for shape, _ in layout.values())
        if size > self._settings.max_adapter_bytes:
            raise InvalidAdapter("the adapter is over max_adapter_mb")
        config = _config(layout, alpha or own.lora_alpha)
        zeros = {name: np.broadcast_to(np.float32(0), shape) for name, (shape, _) in layout.items()}
        await asyncio.to_thread(self._check, config, zeros)
        self.stop()
        self.status = {"update_count": 0, "last_update_time": None, "num_params": len(layout)}
        status = self.status
        status |= {"active": True, "status": "connecting", "message": f"joining {init_method}"}
        self._task = asyncio.create_task(self._run(status, init_method, world_size, layout, config))

    def stop(self) -> None:
        if self._task and self._task.cancel():
            self.status |= {"active": False, "status": "disconnected"}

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
        except (RayError, TimeoutError) as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            message = str(cause).partition("\n")[0] or "the trainer did not answer in time"
            status |= {"active": False, "status": "error", "error": message}
            logger.error("the collective receiver has stopped: %s", message)
        finally:
            ray.kill(member)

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
                    continue  # a trainer may send its last step again
                head = None, DEFAULT_POLICY, uuid.uuid4().hex, {"step": step}, None
                try:
                    version = await self._publish(_wire.PublishRequest(*head, config, tensors))
                except RollgraphError as error:
                    status["error"] = f"step {step} was refused: {error}"
                    logger.error("%s", status["error"])
                    continue
                last = contents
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
