"""Starts vLLM's engine, and finds the cause when one of its processes fails."""

import copy
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs
from vllm.config import LoggingConfig, StructuredOutputsConfig
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from deployments.backends import proof
from deployments.backends.base import EngineSpec, Result
from deployments.backends.vllm.private_api import outputs, worker
from rollgraph.protocol.options import UnknownKey
from weights.model.info import SetupError

_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_NO_CAUSE = re.compile(r"EngineDeadError|root cause|^Exception: Call to")


class ErrorLog:
    """Files that vLLM's processes also log to. It tells its caller of no cause, and of no step."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "errors.log"
        self._settings = folder / "logging.json"
        self._steps = folder / "steps.log"
        self._file.touch()
        self._steps.touch()

    def logging_config(self) -> LoggingConfig:
        usual = LoggingConfig()
        if usual.pylogging_config_file or not usual.configure_logging:
            return usual  # The environment has asked for other logging.
        settings = copy.deepcopy(outputs.DEFAULT_LOGGING_CONFIG)
        settings["handlers"]["errors"] = {
            "class": "logging.FileHandler",
            "filename": str(self._file),
            "level": "ERROR",
        }
        settings["handlers"]["steps"] = {
            "class": "logging.FileHandler",
            "filename": str(self._steps),
        }
        settings["loggers"]["vllm"]["handlers"] += ["errors", "steps"]
        self._settings.write_text(json.dumps(settings))
        return LoggingConfig(pylogging_config_file=str(self._settings))

    def cause(self) -> str:
        """The latest exception, or nothing if the process was killed."""
        lines: list[str] = _EXCEPTION.findall(self._file.read_text(errors="replace"))
        return next((line[:1000] for line in reversed(lines) if not _NO_CAUSE.search(line)), "")

    def has_loaded_weights(self) -> bool:
        return b"Model loading took" in self._steps.read_bytes()

    def clear(self) -> None:
        self._file.write_text("")


def check_arguments(arguments: dict[str, Any], spec: EngineSpec) -> None:
    known = [field.name for field in fields(AsyncEngineArgs)]
    for name in arguments:
        if name not in known:
            raise SetupError(f"engine.{name}: {UnknownKey(name, known)}")
    if current_platform.is_cpu() == bool(spec.gpus):
        built, needs = ("the CPU", "0") if spec.gpus else ("GPUs", "1 or more")
        raise SetupError(f"this vLLM is built for {built}, so the pool needs num_gpus: {needs}")


async def start(
    arguments: dict[str, Any],
    spec: EngineSpec,
    log: ErrorLog,
    stats: dict[str, int],
    readers: Mapping[str, outputs.Reader],
    deliver: Callable[[list[Result]], None],
) -> Any:
    """vLLM's engine with our extensions. It will keep `stats` current, and feed `readers`."""
    ours: dict[str, Any] = {
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),  # as on torch
        "logging_config": log.logging_config(),
    }
    lent_routing = arguments["enable_return_routed_experts"] and worker.lacks_routing()
    if lent_routing:
        ours |= worker.LENT_ROUTING
    try:
        llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(**arguments | ours),
            usage_context=UsageContext.OPENAI_API_SERVER,  # for the batch sizes of `vllm serve`
            stat_loggers=[outputs.logger_into(stats)],
        )
    except ValueError as error:
        raise proof.refusal("vllm", spec.model, f"vLLM refused its arguments: {error}") from error
    except RuntimeError as error:
        cause = log.cause()
        if not cause or "memory" in cause.lower():  # Another try may find the memory free.
            raise RuntimeError(f"vLLM did not start: {cause or error}") from error
        raise proof.refusal("vllm", spec.model, cause) from error
    try:
        # This must come before the first `await`, at which vLLM begins to wait for a message.
        counts = not arguments["disable_log_stats"] or bool(arguments.get("otlp_traces_endpoint"))
        outputs.tap_outputs(llm, readers, deliver, vllm_counts_tokens=counts)
        await llm.collective_rpc("report_tempered_logprobs")
        await llm.collective_rpc("follow_transformers")
        if arguments["return_sampling_mask"]:
            await llm.collective_rpc("mask_on_request")
            outputs.admit_requests_without_masks(llm)
        if lent_routing:
            await llm.collective_rpc("record_routing")
        if not spec.gpus:
            await llm.collective_rpc("tune_for_cpu")
    except Exception:
        llm.shutdown()
        raise
    return llm
