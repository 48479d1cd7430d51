"""Tiny models, adapters for them, and the reference: plain transformers + peft in float32."""

import functools
import json
import math
import random
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from rollgraph import Rollout
from weights.adapter import PEFT_PREFIX
from weights.names import is_in_tower

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3
CONTEXT = 2048
EOS = 2

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,  # peaked distributions, in which a wrong attention shows
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}


def build(folder, family, seed=0, tokenizer=None, **changes):
    shape = {**_SHAPE, **changes}
    if family in ("gpt2", "gpt_neox", "gptj"):
        del shape["num_key_value_heads"], shape["head_dim"]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide one that is dropped
            parameter.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    (tokenizer or AutoTokenizer.from_pretrained(SMOL)).save_pretrained(folder)
    return str(folder)


def byte_tokenizer(more=()):
    """Its vocabulary is three special tokens, the bytes, and `more` special tokens."""
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(ByteLevel.alphabet())]
    inner = Tokenizer(BPE({token: id for id, token in enumerate(tokens)}, []))
    inner.pre_tokenizer, inner.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens([*tokens[:3], *more])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=tokens[EOS])
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return tokenizer


def build_micro(folder, seed=0, **changes):
    """It has a token for each byte, so prompt it with text."""
    tokenizer = byte_tokenizer()
    return build(folder, "llama", seed, tokenizer, **{"vocab_size": len(tokenizer), **changes})


def as_gguf(source, file, kind="F32"):
    """As llama.cpp's converter would write it."""
    import gguf

    model, tokenizer = Model(source).load(), AutoTokenizer.from_pretrained(source)
    config, writer = model.config, gguf.GGUFWriter(file, model.config.model_type)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width := config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    added = tokenizer.added_tokens_decoder
    writer.add_token_types([3 if id in added else 1 for id in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(tokenizer.chat_template)
    if config.rope_parameters["rope_type"] == "llama3":
        plain = theta ** -(torch.arange(0, width, 2) / width)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], 99)
    for name, tensor in model.named_parameters():
        values, stored = (
            tensor.detach(),
            gguf.GGMLQuantizationType[kind if tensor.dim() > 1 else "F32"],
        )
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        packed = gguf.quantize(values.numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), packed, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(file)


def quantized_for_mlx(source, folder, bits):
    from mlx_lm import convert

    convert(source, str(folder), quantize=True, q_bits=bits, q_group_size=32)
    return str(folder)


def trained_with_mlx(source, folder):
    """A few steps of mlx-lm's own LoRA training, saved to `folder` as its trainer saves it."""
    import mlx.core as mx
    from mlx.optimizers import Adam
    from mlx_lm.tuner import TrainingArgs, linear_to_lora_layers, train
    from mlx_lm.utils import load_model

    mx.random.seed(0)
    model, _ = load_model(Path(source))
    model.freeze()
    parameters = {"rank": 4, "scale": 5.0, "dropout": 0.0}
    linear_to_lora_layers(model, 1, parameters)
    file = str(folder / "adapters.safetensors")
    args = TrainingArgs(batch_size=1, iters=2, adapter_file=file)
    train(model, Adam(0.01), [(ids(8), 0)], None, args)
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def chat_template(name):
    """A real model's, of those that TRL ships."""
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    return (folder / f"{name}.jinja").read_text()


def assert_sampled_from(model, prompt, output, got, temperature=1.0, unlike=None):
    rollouts = [Rollout(token_ids=list(output), logprobs=list(got))]
    assert_true_to(
        model,
        SimpleNamespace(prompt_token_ids=list(prompt), rollouts=rollouts),
        temperature,
        unlike,
    )


def ids(count, seed=0):
    return random.Random(seed).choices(range(20, 40_000), k=count)


class Model:
    def __init__(self, source):
        self.source = source
        self.adapter = functools.cache(self.new_adapter)
        self.retrained = functools.cache(self.new_retrained)

    @functools.cached_property
    def base(self):
        return self.load()

    @functools.cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.source)

    def load(self):
        return AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32).eval()

    def new_retrained(self, seed):
        """With every weight moved."""
        model = self.load()
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
        return model

    def new_adapter(self, seed, std=0.05, towers=False, **config):
        """Without `towers`, it is as training on text leaves it: LoRA in a tower is still zero."""
        torch.manual_seed(seed)
        config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **config}
        model = get_peft_model(self.load(), LoraConfig(**config)).eval()
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                parameter.data.normal_(0, std)
                parameter.data *= towers or not is_in_tower(name.removeprefix(PEFT_PREFIX))
            elif ".modules_to_save." in name or ".trainable_tokens_delta." in name:
                parameter.data += std * torch.randn_like(parameter)
        return model


@torch.no_grad()
def logits(model, prompt, output):
    """The logits from which each of `output` was to be drawn."""
    keep = len(output) + 1
    return model(torch.tensor([prompt + output]), logits_to_keep=keep).logits[0, :-1].double()


def logprobs(model, prompt, output, temperature=1.0):
    table = (logits(model, prompt, output) / temperature).log_softmax(-1)
    return table[range(len(output)), output].tolist()


def gap(got, expected):
    """The largest difference. It fails for NaN or for no values, which would pass any bound."""
    gaps = [abs(a - b) for a, b in zip(got, expected, strict=True)]
    assert gaps and not any(map(math.isnan, gaps)), (got, expected)
    return max(gaps)


def sampled(groups):
    """`groups`, if every rollout of them ran to its end. A list of failed groups is true too."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    assert rollouts and all(r.finish_reason in ("stop", "length") for r in rollouts), rollouts
    return groups


def assert_true_to(model, group, temperature=1.0, unlike=None):
    """Every rollout matches `model`, and would have failed against `unlike`."""
    for rollout in group.rollouts:
        assert rollout.token_ids, rollout
        args = group.prompt_token_ids, rollout.token_ids, temperature
        assert gap(rollout.logprobs, logprobs(model, *args)) < TOLERANCE
        if unlike is not None:
            # No wider margin: a few random tokens can score nearly alike under both.
            assert gap(rollout.logprobs, logprobs(unlike, *args)) > TOLERANCE


def assert_spans_true(by_version, group):
    """The spans tile each rollout, and each token's logprob is true for its span's version."""
    for rollout in group.rollouts:
        expected = []
        for span in rollout.weight_versions:
            assert len(expected) == span.start < span.end
            known = group.prompt_token_ids + rollout.token_ids[: span.start]
            expected += logprobs(
                by_version[span.version], known, rollout.token_ids[span.start : span.end]
            )
        assert gap(rollout.logprobs, expected) < TOLERANCE


def distribution(row, prompt, before, **options):
    """vLLM's definition of the sampled distribution, one step at a time. Returns logprobs."""
    row, get = row.clone(), options.get
    if len(before) < get("min_tokens", 0):
        row[[EOS, *get("stop_token_ids", [])]] = -torch.inf
    for token, bias in get("logit_bias", {}).items():
        row[token] += bias
    for token in set(prompt + before):
        penalty = get("repetition_penalty", 1)
        row[token] = row[token] / penalty if row[token] > 0 else row[token] * penalty
    for token in set(before):
        row[token] -= get("frequency_penalty", 0) * before.count(token) + get("presence_penalty", 0)
    if get("temperature", 1) == 0:
        return row.log_softmax(-1)
    row /= get("temperature", 1)
    probs = row.softmax(-1)
    row[probs < get("min_p", 0) * probs.max()] = -torch.inf
    if get("top_k", 0) > 0:
        row[row.argsort(descending=True)[get("top_k") :]] = -torch.inf
    if get("top_p", 1) < 1:
        probs, order = row.softmax(-1).sort(descending=True)
        row[order[probs.cumsum(-1) - probs >= get("top_p")]] = -torch.inf
    return row.log_softmax(-1)
