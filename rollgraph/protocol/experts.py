"""Reads the size of a mixture of experts from transformers' config, whose keys vary by family."""

from typing import Any, NamedTuple

_COUNT = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class Experts(NamedTuple):
    """The routed experts of one layer."""

    total: int
    per_token: int


def experts_of(config: Any) -> Experts | None:
    """None for a dense model."""
    text_config = config.get_text_config()

    def first(keys: tuple[str, ...]) -> int:
        values = (getattr(text_config, key, None) for key in keys)
        return next((value for value in values if value and isinstance(value, int)), 0)

    experts = Experts(first(_COUNT), first(_PER_TOKEN))
    switched_on = getattr(text_config, "enable_moe_block", True)
    return experts if switched_on and experts.total > 1 and experts.per_token else None
