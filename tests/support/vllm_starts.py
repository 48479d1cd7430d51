"""Makes vLLM start in seconds. It would import itself anew in two more processes at each start."""

import multiprocessing

from vllm.model_executor.models import registry
from vllm.v1.engine import utils

PRELOADED = [
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.models.transformers",
    "tests.support.vllm_starts",
]


def share_imports():
    """Engines fork from one server. A graph on Ray still starts them in vLLM's own way."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    utils.get_mp_context = lambda: context
    registry._run_in_subprocess = lambda inspect: inspect()  # That only guards a GPU.
