"""The options of a generate call: their ranges, and errors that name the one at fault."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollgraph.errors import InvalidRequest
from rollgraph.protocol import limits
from rollgraph.protocol.decoding import DecoderName, DecoderOptions, checked, with_defaults
from rollgraph.types import LogprobsMode

DEFAULT_POLICY = "default"
MAX_TOP_LOGPROBS = 128
CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")

M = TypeVar("M", bound=BaseModel)
Name = Annotated[str, Field(max_length=limits.MAX_NAME_CHARS)]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARS)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class Strict(BaseModel):
    """A model that refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    extra_keys: ClassVar[tuple[str, ...]] = ()  # known too, though they are not fields

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            fields = cls.model_fields
            for key in given:
                if key not in fields and key not in cls.extra_keys:
                    raise UnknownKey(f"{key!s:.200}", [*fields, *cls.extra_keys])
        return given


class UnknownKey(ValueError):
    def __init__(self, key: str, known: Iterable[str]) -> None:
        super().__init__("unknown key" + did_you_mean(key, known))
        self.key = key


def did_you_mean(key: str, known: Iterable[str]) -> str:
    """The end of a message, if one of `known` is close to `key`."""
    close = difflib.get_close_matches(key, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


class Selection(Strict):
    """Which weights a call runs on, where, and what they see."""

    model: Name | None = None
    policy: Name = DEFAULT_POLICY
    version: int | None = Field(None, ge=0)
    pool: Name | None = None
    priority: int = 0
    cache_salt: Name = ""
    active_adapter: Name | None = None
    images: list[str] | None = None


class Options(Selection):
    """How to sample one prompt. The options of its decoder, if it has one, are in `model_extra`."""

    model_config = ConfigDict(extra="allow")
    extra_keys = tuple(DecoderOptions.model_fields)

    n: int = Field(1, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=1e6)
    dynamic_temperature: bool = False
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    stop: list[_Stop] = Field(default_factory=list, max_length=limits.MAX_STOPS)
    stop_token_ids: list[int] = Field(default_factory=list, max_length=limits.MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    logit_bias: dict[int, _Bias] = Field(default_factory=dict)
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    sampling_mask: bool = False
    routed_experts: bool = False
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None
    add_special_tokens: bool | None = None  # by default to text, and not to a rendered chat
    skip_special_tokens: bool = True
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    seed: int | None = None
    session: str | None = Field(None, min_length=1, max_length=256)
    keep_reasoning: bool | None = None  # by default as in the last turn, or else the config
    logprobs_mode: LogprobsMode | None = None
    on_update: Literal["finish", "switch"] = "finish"
    deadline_s: float | None = Field(None, gt=0)
    first: int | None = Field(None, ge=1)
    decoding: DecoderName | None = None

    @model_validator(mode="before")
    @classmethod
    def _decoder_defaults(cls, given: Any) -> Any:
        return with_defaults(given) if isinstance(given, Mapping) else given

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_string(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        """Pydantic would look at every entry before it counts them."""
        if isinstance(biases, Mapping) and len(biases) > limits.MAX_LOGIT_BIASES:
            raise ValueError(f"should have at most {limits.MAX_LOGIT_BIASES} entries")
        return biases

    @field_validator(*CONSTRAINTS, "tools", "chat_template_kwargs", mode="before")
    @classmethod
    def _small_enough(cls, value: Any, info: ValidationInfo) -> Any:
        limits.check_size(value, str(info.field_name), limits.MAX_OPTION_SIZE)
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if extra := self.model_extra:
            values = checked(self.decoding, extra)
            extra.clear()  # so that equal options dump alike, in whatever order they were given
            extra.update(values)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest("min_tokens: must not exceed max_tokens", "min_tokens")
        if self.first is not None and self.first > self.n:
            raise InvalidRequest("first: must not exceed n", "first")
        if self.sampling_mask and not self.truncates:
            raise InvalidRequest("sampling_mask: needs top_k, top_p or min_p", "sampling_mask")
        if self.routed_experts and self.decoding:
            name = "routed_experts"
            raise InvalidRequest(f"{name}: cannot go with decoding={self.decoding!r}", name)
        if constraint := self.constraint:
            clashes = [name for name in CONSTRAINTS if getattr(self, name) is not None][1:]
            clashes += [
                name for name in ("min_tokens", "ignore_eos", "decoding") if getattr(self, name)
            ]
            if clashes:
                raise InvalidRequest(f"{clashes[0]}: cannot go with {constraint}", clashes[0])
        if self.decoding == "cot_decoding" and self.on_update == "switch":
            raise InvalidRequest("on_update: cot_decoding keeps to one version", "on_update")
        return self

    @property
    def constraint(self) -> str | None:
        """The name of the option that constrains the output, if one does."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


class ScoreOptions(Selection):
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    temperature: float = Field(1.0, ge=0, le=1e6)


def parse(kind: type[M], given: Mapping[str, Any]) -> M:
    """Validate `given`, in which None stands for the default."""
    try:
        return kind.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        raise invalid(error) from None


def invalid(error: ValidationError) -> InvalidRequest:
    """Pydantic's first complaint, in one line that names the field."""
    first = error.errors()[0]
    path = [str(part) for part in first["loc"]]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        path.append(cause.key)
    if isinstance(cause, Exception):
        message = str(cause)
    elif first["type"] in ("missing", "json_invalid", "too_long", "string_too_long"):
        message = first["msg"]
    else:
        message = f"{first['msg']}, not {first['input']!r:.80}"
    if not path:
        return InvalidRequest(message)
    return InvalidRequest(f"{'.'.join(path)}: {message}", path[0])
