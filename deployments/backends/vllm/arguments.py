"""vLLM's engine arguments: our defaults for a GPU or the CPU, under the pool's own."""

import secrets
from typing import Any

from deployments.backends.base import EngineSpec
from deployments.backends.capabilities import PROJECTIONS
from deployments.backends.vllm import Options
from deployments.backends.vllm.images import image_arguments
from weights.model.info import SetupError


def engine_arguments(spec: EngineSpec, options: Options) -> dict[str, Any]:
    spec.model.refuse_gguf("vllm")
    capabilities = options.capabilities(spec.logprobs_mode, spec.gpus)
    arguments: dict[str, Any] = {
        "model": str(spec.model.folder()),  # by name, it needs a listing that mirrors may lack
        "trust_remote_code": spec.model.trust_remote_code,
        "load_format": "safetensors",
        "dtype": spec.dtype,
        "hf_overrides": _float32_head(spec, options),
        "max_model_len": spec.model.max_model_len,
        "max_num_seqs": spec.max_sequences,
        "logprobs_mode": f"{capabilities.logprobs_modes[0]}_logprobs",
        "generation_config": "vllm",  # neutral, whatever the checkpoint suggests
        "seed": secrets.randbits(31),  # by default every replica would draw the same samples
        "enable_lora": True,
        # Not lm_head: on the CPU, its LoRA wrapper kills the engine if a scoring shares a batch.
        "lora_target_modules": PROJECTIONS,
        "max_loras": 4,
        "max_cpu_loras": max(16, (options.model_extra or {}).get("max_loras", 0)),
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        # Its workers are children of the replica, on the devices that Ray gave it.
        "distributed_executor_backend": "uni" if options.devices == 1 else "mp",
        **(_for_gpu(spec) if spec.gpus else _for_cpu(spec)),
        **(image_arguments(spec) if spec.model.vision else {}),
        **options.model_dump(),
        "max_lora_rank": capabilities.max_rank,
        "worker_extension_cls": "deployments.backends.vllm.private_api.Extension",
        "max_logprobs": options.max_logprobs + 1,  # The extension takes one entry.
    }
    if not spec.gpus and arguments["enable_chunked_prefill"]:
        raise SetupError("engine.enable_chunked_prefill: on the CPU, a seed would kill the engine")
    return arguments


def cpu_environment(spec: EngineSpec, options: Options) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(max(1, spec.cpus // options.devices)),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # other replicas share these cores
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no worker process besides the engine's own
    }


def _float32_head(spec: EngineSpec, options: Options) -> dict[str, Any]:
    if spec.model.quantized or (options.model_extra or {}).get("quantization"):
        return {}  # The head may be quantized too, and vLLM would then fail on the first step.
    head = {"head_dtype": "float32"}
    return {**head, "text_config": head} if spec.model.vision else head


def _for_gpu(spec: EngineSpec) -> dict[str, Any]:
    if spec.dtype == "float32":
        raise SetupError("on a GPU, vLLM serves LoRA only in 16 bits: change dtype, or use torch")
    return {"gpu_memory_utilization": 0.9 * min(1, spec.gpus), "enable_sleep_mode": True}


def _for_cpu(spec: EngineSpec) -> dict[str, Any]:
    return {
        "dtype": "float32" if spec.dtype == "auto" else spec.dtype,
        "enforce_eager": True,
        "block_size": 32,
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(spec.model.max_model_len, spec.max_sequences),
        "kv_cache_memory_bytes": 1 << 30,  # unset, it claims most of the memory
    }
