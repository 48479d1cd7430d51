"""Tiny random models, with a tokenizer and adapters."""

import copy
import random
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from deployments.backends.capabilities import Capabilities

END = "<|endoftext|>"
CONTEXT = 256
RANK = 8

# Heads have the widths of real models, since GPU kernels are built only for those.
_DENSE: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.08,  # peaked distributions, in which a wrong attention shows
    "eos_token_id": 0,
}
_EXPERTS: dict[str, Any] = {
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
}
_RECURRENT: dict[str, Any] = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "shared_expert_intermediate_size": 128,
}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", _DENSE),
    "mixture": ("qwen3_moe", _DENSE | _EXPERTS),
    "hybrid": ("qwen3_next", _DENSE | _EXPERTS | _RECURRENT),
}


def save_tokenizer(folder: Path) -> None:
    """It has one special token, and the bytes."""
    tokens = [END, *sorted(ByteLevel.alphabet())]
    inner = Tokenizer(BPE({token: id for id, token in enumerate(tokens)}, []))
    inner.pre_tokenizer = ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([END])
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END).save_pretrained(folder)


def build(name: str, folder: Path, seed: int = 0) -> Any:
    """A model in float32, which is also saved to `folder`."""
    family, settings = FAMILIES[name]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):  # A state that is forgotten at once would hide a wrong one.
            tensor.uniform_(-4, 0)
        elif tensor.dim() == 1:  # Zeros and ones would hide a tensor that was dropped.
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model.eval()


def adapted(base: Any, capabilities: Capabilities, seed: int, rank: int = RANK) -> Any:
    """A copy of `base` with LoRA on its linear layers, and on its experts if those are served."""
    experts = [name for name, _ in base.named_parameters() if ".experts." in name]
    modules = [
        name
        for name, module in base.named_modules()
        # peft would take a shared expert's layers to mean the routed ones too, at twice the rank.
        if isinstance(module, torch.nn.Linear) and "proj" in name and "shared_expert" not in name
    ]
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="|".join(modules),
        target_parameters=experts if experts and capabilities.adapts_experts else None,
    )
    torch.manual_seed(seed)
    model = get_peft_model(copy.deepcopy(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    return model.eval()


def prompt(length: int, seed: int, vocab_size: int = 512) -> list[int]:
    return random.Random(seed).choices(range(1, vocab_size), k=length)
