"""The options of the reasoning decoders, under optillm's names.

Callers pass them beside the ordinary ones, and `Options` keeps them as its extra keys.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rollgraph.errors import InvalidRequest
from rollgraph.protocol.limits import MAX_NAME_CHARS, MAX_PREFILL_CHARS

_THINKING = (
    *("min_thinking_tokens", "max_thinking_tokens", "max_thoughts", "prefill"),
    *("start_think_token", "end_think_token", "thought_switch_tokens"),
)
_BEAMS = ("num_beams", "length_penalty", "no_repeat_ngram_size", "early_stopping")
OWN_OPTIONS = {
    "cot_decoding": ("k", "aggregate_paths", *_BEAMS),
    "entropy_decoding": ("clarifying_token",),
    "thinkdeeper": ("reasoning_effort", *_THINKING),
    "autothink": (
        "complexity",
        "steering_dataset",
        "target_layer",
        "pattern_strengths",
        *_THINKING,
    ),
}
# The defaults that each decoder gives to ordinary options.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cot_decoding": {"max_tokens": 512, "temperature": 0},
    "entropy_decoding": {"max_tokens": 4096, "top_k": 27, "min_p": 0.03},
    "thinkdeeper": {"max_tokens": 4096},
    "autothink": {},
}

DecoderName = Literal["cot_decoding", "entropy_decoding", "thinkdeeper", "autothink"]
Text = Annotated[str, Field(min_length=1, max_length=1000)]


class DecoderOptions(BaseModel):
    """None leaves a value to the decoder."""

    model_config = ConfigDict(allow_inf_nan=False)

    k: int | None = Field(None, ge=1, le=128)
    aggregate_paths: bool | None = None
    # optillm passes these to transformers. Their defaults ask for nothing, and only they are taken.
    num_beams: Literal[1] | None = None
    length_penalty: float | None = Field(None, ge=1, le=1)
    no_repeat_ngram_size: Literal[0] | None = None
    early_stopping: Literal[False] | None = None
    clarifying_token: Text | None = None
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    min_thinking_tokens: int | None = Field(None, ge=0)
    max_thinking_tokens: int | None = Field(None, ge=0)
    max_thoughts: int | None = Field(None, ge=0)
    prefill: str | None = Field(None, max_length=MAX_PREFILL_CHARS)
    start_think_token: Text | None = None
    end_think_token: Text | None = None
    thought_switch_tokens: list[Text] | None = Field(None, min_length=1, max_length=100)
    complexity: Literal["HIGH", "LOW"] | None = None
    steering_dataset: str | None = Field(None, max_length=MAX_NAME_CHARS)
    target_layer: int | None = Field(None, ge=0)
    pattern_strengths: dict[Text, float] | None = Field(None, max_length=100)


def with_defaults(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """A call's options, over the defaults of the decoder that it names."""
    name = given.get("decoding")
    return {**_DEFAULTS.get(name, {}), **given} if isinstance(name, str) else given


def checked(decoder: DecoderName | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The validated values of `given`, which must all be options of `decoder`."""
    values = DecoderOptions.model_validate(given).model_dump(exclude_none=True)
    for name in sorted(values.keys() - OWN_OPTIONS.get(decoder or "", ())):
        owners = " or ".join(repr(other) for other, own in OWN_OPTIONS.items() if name in own)
        raise InvalidRequest(f"{name}: needs decoding={owners}", name)
    return values
