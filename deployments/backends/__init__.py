"""The engines. Each package declares its `engine` options and capabilities, and loads lazily."""

import platform
from importlib.util import find_spec

from deployments.backends import mlx, pytorch, tinygrad, vllm
from deployments.backends.base import Dtype

EngineOptions = pytorch.Options | vllm.Options | mlx.Options | tinygrad.Options

BACKENDS: dict[str, type[EngineOptions]] = {
    "torch": pytorch.Options,
    "vllm": vllm.Options,
    "mlx": mlx.Options,
    "tinygrad": tinygrad.Options,
}
AUTO = ("torch", "vllm", "mlx")  # what `best_for_this_node` may say


def best_for_this_node(gpus: float, dtype: Dtype) -> str:
    """What `backend: auto` runs. On a CPU, torch is faster than either of the others."""
    if gpus and dtype != "float32" and find_spec("vllm"):
        return "vllm"
    if (platform.system(), platform.machine()) == ("Darwin", "arm64") and find_spec("mlx_lm"):
        return "mlx"
    return "torch"
