"""The engines. Each package declares its `engine` options and capabilities, and loads lazily."""

import platform
from importlib.util import find_spec

from deployments.backends import mlx, pytorch, tinygrad, vllm
from deployments.backends.base import Dtype
from rollgraph.process.log import get_logger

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
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        best, module = "mlx", "mlx_lm"
    elif gpus and dtype != "float32":
        best, module = "vllm", "vllm"
    else:
        return "torch"
    if find_spec(module):
        return best
    get_logger().warning(
        "the torch backend runs, since %s is not installed. It suits this node better: "
        "pip install '.[%s]'",
        module,
        best,
    )
    return "torch"
