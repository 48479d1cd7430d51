"""All that this package uses of other libraries beyond their documented interfaces.

tests/unit/test_weights_private_api.py fails when one of these moves. Each library is imported where
it is used, since some processes must not load it.
"""

import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any


def tied_tensors(model: Any) -> dict[str, str]:
    """Each tensor that `save_pretrained` leaves out, with the one that it equals."""
    return dict(model.all_tied_weights_keys)


def unused_tensors(model: Any) -> list[str]:
    """Patterns for the tensors of a checkpoint that `from_pretrained` passes over in silence."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def loading_rules(model: Any) -> Callable[[str], tuple[str, tuple[int, ...] | None]]:
    """For a name in a checkpoint: the tensor that `from_pretrained` loads it into, and the part.

    The part is () for all of it, or an expert and the place of this matrix among that expert's.
    It is None if the values are converted in any other way.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
    state = model.state_dict()

    def load_as(name: str) -> tuple[str, tuple[int, ...] | None]:
        loaded, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if pattern is None:
            return loaded, ()
        rule = by_pattern[pattern]
        steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
        expert = re.search(r"\.experts\.(\d+)\.", name)
        if expert and steps in (stacking, stacking[:1]):
            return loaded, (int(expert[1]), rule.source_patterns.index(pattern))
        return loaded, None

    return load_as


def fuse_experts_lora(model: Any, config: Any, state: dict[str, Any]) -> dict[str, Any]:
    """What peft makes of an adapter's tensors as it loads them. It has no public way to say."""
    from peft.utils.transformers_weight_conversion import (
        convert_peft_adapter_state_dict_for_transformers,
    )

    return convert_peft_adapter_state_dict_for_transformers(model, config, state)


def no_targets() -> str:
    """The `target_modules` under which peft adapts nothing, and does not complain."""
    from peft.utils.constants import DUMMY_TARGET_MODULES

    return DUMMY_TARGET_MODULES


def is_causal(model_type: str) -> bool:
    """The public mapping is by class, so it would not know a model's own config class."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def relative_imports(file: str | Path) -> list[str]:
    """The modules of a model's own code that one of its files imports."""
    from transformers.dynamic_module_utils import get_relative_imports

    return get_relative_imports(file)


def gguf_reader() -> Any:
    """It has `read_gguf_metadata`, `get_gguf_tokenizer` and `convert_gguf_tokenizer`."""
    from transformers.integrations import gguf

    return gguf


def stream_from_hub(url: str, headers: dict[str, str], timeout_s: float) -> Any:
    """A context with the reply to a GET, which has the hub's token and is tried up to 3 times."""
    from huggingface_hub.utils._headers import build_hf_headers
    from huggingface_hub.utils._http import http_stream_backoff

    headers = build_hf_headers() | headers
    return http_stream_backoff(
        "GET", url, max_retries=2, headers=headers, timeout=timeout_s, follow_redirects=True
    )


def process_group(
    name: str, size: int, rank: int, backend: str, store: Any, wait: timedelta
) -> Any:
    """Atropos's trainer makes its side so too, and no public function names the keys alike."""
    from torch.distributed.distributed_c10d import GroupName, _new_process_group_helper

    made = _new_process_group_helper(size, rank, [], backend, store, GroupName(name), timeout=wait)
    return made[0]
