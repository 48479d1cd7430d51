"""Gives `vllm serve` a pool's LoRA for the CPU, as its `worker_extension_cls`."""

from deployments.backends.vllm.private_api import cpu_lora

cpu_lora.install()


class Extension:
    """Importing this module in the worker is all that is needed."""
