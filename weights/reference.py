"""The yardstick for `verify`: transformers + peft in float32, and no code of any backend."""

from pathlib import Path
from typing import Any

from weights.model_info import ModelInfo

Logprobs = list[list[float]]


def reference_logprobs(
    info: ModelInfo,
    adapter: Path | None,
    pairs: list[tuple[list[int], list[int]]],
) -> tuple[Logprobs, Logprobs]:
    """Each (prompt, output) pair's logprobs under the base model, and with the adapter."""
    import torch
    from peft import PeftModel
    from transformers.utils.logging import disable_progress_bar

    @torch.no_grad()
    def run(model: Any) -> Logprobs:
        result = []
        for prompt, output in pairs:
            logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
            result.append(logits.log_softmax(-1)[range(len(output)), output].tolist())
        return result

    disable_progress_bar()
    model = info.auto_class().from_pretrained(
        info.source,
        revision=info.revision,
        trust_remote_code=info.trust_remote_code,
        dtype=torch.float32,
        use_safetensors=True,
    )
    base = run(model)
    if adapter is None:
        return base, base
    return base, run(PeftModel.from_pretrained(model, adapter, torch_device="cpu"))
