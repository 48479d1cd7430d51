"""Tiny random models of the families that people train, saved as their real checkpoints are."""

import copy
import json
import random
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig

from tests.support import models
from tests.support.models import CONTEXT, EOS, Model, byte_tokenizer, chat_template

VOCABULARY = 320
VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_START, VISION_END, IMAGE, VIDEO = range(259, 263)  # after the bytes

_TEXT = {
    "vocab_size": VOCABULARY,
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
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 32}
_GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "num_hidden_layers": 3,
}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN3_5 = {
    **_HYBRID,
    "rope_parameters": {**_MROPE, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 64,
    "initializer_range": 0.1,
}
_QWEN_TOKENS = {
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}


def _with_tower(text, tower, **whole):
    return {"text_config": _TEXT | text, "vision_config": tower, **whole}


# For each model type: the class in its checkpoints' `architectures`, and its config.
FAMILIES = {
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        _with_tower(_QWEN3_5, _QWEN_TOWER, **_QWEN_TOKENS),
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _with_tower(_QWEN3_5 | _SHARED_EXPERT, _QWEN_TOWER, **_QWEN_TOKENS),
    ),
    "qwen3_next": ("Qwen3NextForCausalLM", _TEXT | _HYBRID | _SHARED_EXPERT),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _TEXT | _EXPERTS | {"norm_topk_prob": True}),
    "gpt_oss": (
        "GptOssForCausalLM",
        _TEXT | _SLIDING | {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", _TEXT | _GROUPED_EXPERTS | {"attention_bias": True}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {key: value for key, value in _TEXT.items() if key != "head_dim"}
        | _GROUPED_EXPERTS
        | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # Only vLLM reads these.
        | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
        | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32},
    ),
    "olmo3": ("Olmo3ForCausalLM", _TEXT | _SLIDING | {"hidden_size": 128}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        _with_tower(
            _SLIDING | {"query_pre_attn_scalar": 24, "initializer_range": 0.1},
            _TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            mm_tokens_per_image=4,
            boi_token_index=VISION_START,
            eoi_token_index=VISION_END,
            image_token_index=IMAGE,
        ),
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        _with_tower(
            {
                "num_hidden_layers": 4,
                "layer_types": _SLIDING["layer_types"] * 2,
                "sliding_window": 16,
                "global_head_dim": 64,
                "num_kv_shared_layers": 2,
                "hidden_size_per_layer_input": 32,
                "vocab_size_per_layer_input": VOCABULARY,
                "final_logit_softcapping": 30.0,
                "initializer_range": 0.1,
            },
            _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 64},
            boi_token_id=VISION_START,
            eoi_token_id=VISION_END,
            image_token_id=IMAGE,
            video_token_id=VIDEO,
        ),
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        _with_tower(
            {"model_type": "mistral", "sliding_window": None},
            _TOWER | {"model_type": "pixtral", "head_dim": 32, "image_size": 28, "patch_size": 14},
            image_token_index=IMAGE,
            tie_word_embeddings=False,
        ),
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        _with_tower(
            {"rope_parameters": {**_MROPE, "mrope_section": [6, 5, 5]}},
            _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
            **_QWEN_TOKENS,
        ),
    ),
}
# Only the tests of images use these.
_OTHER_VISION = {
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        _with_tower(
            {"rope_parameters": {**_MROPE, "mrope_section": [6, 5, 5]}, **_EXPERTS},
            _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
            **_QWEN_TOKENS,
        ),
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        _with_tower(
            {
                "head_dim": 16,
                "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]},
            },
            {key: value for key, value in _QWEN_TOWER.items() if key != "num_position_embeddings"}
            | {"patch_size": 16, "window_size": 64, "fullatt_block_indexes": [1]},
            **_QWEN_TOKENS,
        ),
    ),
}
# The families that take images, and TRL's copies of their chat templates.
VISION_TEMPLATES = {
    "qwen3_5": "qwen3_5_nothink",
    "qwen3_5_moe": "qwen3_5_nothink",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen2_5_vl": "qwen2_5_vl",
}
WITH_TEXT_CLASS = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3")
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
MIXTURES = ("qwen3_5_moe", "qwen3_next", "qwen3_moe", "gpt_oss", "glm4_moe", "deepseek_v3")


class Family(Model):
    """Its reference is the class in `architectures`, which is the one that TRL loads."""

    def load(self, dtype=torch.float32):
        [name] = AutoConfig.from_pretrained(self.source).architectures
        return getattr(transformers, name).from_pretrained(self.source, dtype=dtype).eval()


def as_text_model(whole):
    """A copy of a multimodal model's decoder and head, in the text model's own class."""
    config = copy.deepcopy(whole.config.get_text_config())
    config.tie_word_embeddings = whole.config.tie_word_embeddings
    text = transformers.AutoModelForCausalLM.from_config(config)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    return text.eval()


def build(folder, family, seed=0, **changes):
    """`changes` go to the text model's config."""
    name, settings = (FAMILIES | _OTHER_VISION)[family]
    if "text_config" in settings:
        changes = {"text_config": settings["text_config"] | changes}
    torch.manual_seed(seed)
    model = getattr(transformers, name)(AutoConfig.for_model(family, **settings | changes))
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):  # A state that is forgotten at once would hide a wrong one.
            tensor.uniform_(-4, 0)
        elif tensor.dim() == 1 and tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)  # Zeros and ones would hide a dropped tensor.
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(VISION_TOKENS)
    if family in VISION_TEMPLATES:
        tokenizer.chat_template = chat_template(VISION_TEMPLATES[family])
        _save_qwen_processors(Path(folder), family)
    tokenizer.save_pretrained(folder)
    return Family(str(folder))


def unnamed(folder, family, **changes):
    """A text model of a family that is not among `FAMILIES`."""
    small = {"vocab_size": VOCABULARY, **changes}
    return Model(models.build(folder, family, tokenizer=byte_tokenizer(), **small))


def _save_qwen_processors(folder, family):
    """An image takes 4 to 64 tokens. transformers could not save these without torchvision."""
    older = family == "qwen2_5_vl"
    shared = {
        "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen2_5_VLProcessor" if older else "Qwen3VLProcessor",
    }
    image = {"image_processor_type": "Qwen2VLImageProcessorFast"}
    video = {"video_processor_type": "Qwen2VLVideoProcessor" if older else "Qwen3VLVideoProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(shared | image))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(shared | video))


def ids(count, seed=0):
    """Token ids of bytes."""
    return random.Random(seed).choices(range(3, 259), k=count)
