"""A tiny random Llama with adapters, for measuring the graph and not a model."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

from benchmarks.workload import MODEL


def save_tiny(folder: Path, **changes: Any) -> Any:
    """Save the base model to `folder`, and return it with an adapter."""
    disable_progress_bar()
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, **changes}
    config = LlamaConfig(vocab_size=49152, num_attention_heads=2, initializer_range=0.2, **shape)
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))


@torch.no_grad()
def set_weights(model: Any, seed: int) -> Any:
    """Give the adapter the weights that belong to `seed`."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(0, 0.1, generator=generator)
    return model
