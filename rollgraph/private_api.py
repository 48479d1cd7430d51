"""What the client uses of a trainer's libraries beyond their public API. Each is imported late."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` wrapped, whose parameters have the checkpoint's names."""
    return getattr(model, "_orig_mod", model)


def as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The tensors that `save_pretrained` would write. It can give them only to a disk."""
    from transformers.core_model_loading import revert_weight_conversion

    saved: dict[str, Any] = revert_weight_conversion(model, state)
    return saved


def stop_repacking(model: Any) -> Callable[[], None]:
    """Make 4-bit layers compute in `eval()` as they do in training. Returns what undoes that.

    On a CPU with bfloat16, bitsandbytes repacks a layer's weights for good at its first product in
    `eval()`. It then rounds the scales and the inputs to bfloat16. No setting turns this off.
    """
    layers = [m for m in model.modules() if getattr(m, "support_avx512bf16_for_cpu", False)]

    def allow(allowed: bool = True) -> None:
        for layer in layers:
            layer.support_avx512bf16_for_cpu = allowed

    allow(False)
    return allow


def write_count(tensor: Any) -> int:
    """How often a tensor was changed in place. Only autograd's own counter knows."""
    return int(tensor._version)


def open_cuda_storage(device: int, *handle: Any) -> Any:
    """A replica's GPU memory. torch's public way needs a pickle, and a bridge file is JSON."""
    import torch

    return torch.UntypedStorage._new_shared_cuda(device, *handle)


def backward_pass() -> int | None:
    """The id of the backward pass that this thread is running, if it is in one."""
    import torch

    id = torch._C._current_graph_task_id()
    return None if id < 0 else id


def trl_prompt_ids(trainer: Any, prompts: list[Any]) -> tuple[list[list[int]], bool]:
    """The prompts as a `GRPOTrainer` renders them with its tools, and whether they have images."""
    token_ids, images, _ = trainer._tokenize_prompts(prompts)
    return token_ids, images is not None


def stand_in_for_vllm(
    trainer: Any,
    sample: Callable[[list[list[int]], bool], tuple[list[list[int]], list[list[float]]]],
    max_model_len: int,
) -> None:
    """Make a `GRPOTrainer` take the graph for a vLLM in its own process.

    Only under `use_vllm` does it correct for the sampler's logprobs, and sample the turns after a
    tool call elsewhere than on its own model. It has no public way to give it another engine.
    `sample` takes prompts and whether they have images, and gives completions and logprobs.
    """

    def generate(prompts: list[list[int]], images: Any, **_: Any) -> tuple[Any, ...]:
        completions, logprobs = sample(prompts, any(images or ()))
        return prompts, completions, [[[one] for one in row] for row in logprobs], None, None

    config = SimpleNamespace(max_model_len=max_model_len)
    trainer.vllm_generation = SimpleNamespace(
        generate=generate,
        sync_weights=lambda: None,
        llm=SimpleNamespace(llm_engine=SimpleNamespace(model_config=config)),
    )
    trainer.use_vllm, trainer.vllm_mode = True, "colocate"
    trainer._last_loaded_step = trainer.state.global_step
