"""vLLM's engine arguments: our defaults for a GPU or the CPU, under the pool's own."""

import secrets
from typing import Any

import torch

from deployments.backends.base import EngineSpec
from deployments.backends.capabilities import Capabilities
from deployments.backends.vllm import Options
from deployments.backends.vllm.images import image_arguments
from weights.model.info import ModelInfo, SetupError
from weights.names import is_in_tower, text_name

_USUAL_TARGETS = [
    f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "gate", "up", "gate_up", "down")
]


def engine_arguments(spec: EngineSpec, options: Options) -> dict[str, Any]:
    spec.model.refuse_gguf("vllm")
    capabilities = options.capabilities(spec.logprobs_mode, spec.gpus)
    arguments: dict[str, Any] = {
        "model": str(spec.model.folder()),  # by name, it needs a listing that mirrors may lack
        "trust_remote_code": spec.model.trust_remote_code,
        "load_format": "safetensors",
        "dtype": spec.dtype,
        "hf_overrides": _float32_head(spec, options),
        "max_model_len": -1 if spec.may_shorten else spec.model.max_model_len,  # -1 is what fits.
        "max_num_seqs": spec.max_sequences,
        "logprobs_mode": f"{capabilities.logprobs_modes[0]}_logprobs",
        "return_sampling_mask": options.makes_masks and spec.logprobs_mode != "raw",
        "generation_config": "vllm",  # neutral, whatever the checkpoint suggests
        "seed": secrets.randbits(31),  # by default every replica would draw the same samples
        "enable_lora": True,
        "lora_target_modules": _lora_targets(spec.model, capabilities),
        "max_loras": 4,
        "max_cpu_loras": max(16, (options.model_extra or {}).get("max_loras", 0)),
        "disable_log_stats": True,
        # Its workers are children of the replica, on the devices that Ray gave it.
        "distributed_executor_backend": "uni" if options.devices == 1 else "mp",
        **(_for_gpu(spec) if spec.gpus else _for_cpu(spec)),
        **(image_arguments(spec) if spec.model.vision else {}),
        "language_model_only": spec.model.multimodal and not spec.model.vision,
        **options.model_dump(),
        **_for_experts(spec.model, capabilities),
        "max_lora_rank": capabilities.max_rank,
        "worker_extension_cls": "deployments.backends.vllm.private_api.worker.Extension",
        "max_logprobs": options.max_logprobs + 1,  # The extension takes one entry.
    }
    return arguments


def cpu_environment(spec: EngineSpec, options: Options) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(max(1, spec.cpus // options.devices)),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # other replicas share these cores
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no worker process besides the engine's own
    }


def _lora_targets(model: ModelInfo, capabilities: Capabilities) -> list[str]:
    """The last names of the decoder's matrices. vLLM's default would leave out the embedding."""
    if model.remote_model:  # Its own code may need libraries that vLLM does without.
        return _USUAL_TARGETS
    empty = model.without_weights(model.config())
    targets = {"experts"} if model.experts and capabilities.adapts_experts else set()
    for name, module in empty.named_modules():
        weight = getattr(module, "weight", None)
        is_matrix = isinstance(weight, torch.Tensor) and weight.dim() == 2
        if isinstance(module, torch.nn.Embedding):
            is_matrix = module is empty.get_input_embeddings()
        if is_matrix and module is not empty.get_output_embeddings() and not is_in_tower(name):
            targets.add(name.rpartition(".")[2])
            if name.endswith(".router"):  # vLLM's experts have a `router` too, which is no matrix.
                targets.remove("router")
                targets |= {text_name(name), f"language_model.{text_name(name)}"}
    return sorted(targets - {"kv_b_proj"})  # vLLM would skip its LoRA in a prefill.


def _for_experts(model: ModelInfo, capabilities: Capabilities) -> dict[str, Any]:
    adapts = bool(model.experts) and capabilities.adapts_experts
    return {
        "enable_return_routed_experts": bool(model.experts) and capabilities.returns_routed_experts,
        "max_expert_lora_rank": capabilities.max_expert_rank if adapts else None,
        # Every family then reads peft's fused matrices. gpt-oss does anyway, in its own order.
        "enable_mixed_moe_lora_format": adapts and model.family != "gpt_oss",
    }


def _float32_head(spec: EngineSpec, options: Options) -> dict[str, Any]:
    if spec.model.quantized or (options.model_extra or {}).get("quantization"):
        return {}  # The head may be quantized too, and vLLM would then fail on the first step.
    head = {"head_dtype": "float32"}
    return {**head, "text_config": head} if spec.model.multimodal else head


def _for_gpu(spec: EngineSpec) -> dict[str, Any]:
    if spec.dtype == "float32":
        raise SetupError("on a GPU, vLLM serves LoRA only in 16 bits: change dtype, or use torch")
    return {"gpu_memory_utilization": 0.9 * min(1, spec.gpus), "enable_sleep_mode": True}


def _for_cpu(spec: EngineSpec) -> dict[str, Any]:
    # The CPU's kernel for RoPE misreads the sliced queries of latent attention, as in DeepSeek's.
    is_latent = hasattr(spec.model.config().get_text_config(), "kv_lora_rank")
    return {
        **({"compilation_config": {"custom_ops": ["-rotary_embedding"]}} if is_latent else {}),
        "dtype": "float32" if spec.dtype == "auto" else spec.dtype,
        "enforce_eager": True,
        "block_size": 32,
        "kernel_config": {"enable_jit_warmup": False},
        "kv_cache_memory_bytes": 1 << 30,  # unset, it claims most of the memory
    }
