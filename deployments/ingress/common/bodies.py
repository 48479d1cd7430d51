"""What the protocols' request bodies share. A field that is not a route's own is an option."""

import json
import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, WithJsonSchema
from starlette.requests import Request

from deployments.config import ToolFormatName
from deployments.ingress.responses import Json
from deployments.replies import formats
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.decoding import OWN_OPTIONS, DecoderOptions
from rollgraph.protocol.limits import MAX_LABEL_SIZE, MAX_NAME_CHARS, check_size
from rollgraph.protocol.options import MAX_TOP_LOGPROBS, Options, Strict, parse

F = TypeVar("F", bound=Strict)

VLLM_VERSION = "0.32.0"  # the vLLM whose replies the tests compare ours with
SESSION_IN_URL = "rollgraph.session"  # a key of the request's scope

# Accepted with these values, which ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "store": (False,),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "spaces_between_special_tokens": (True, False),  # a fast tokenizer never adds them
    "return_weight_versions": (True, False),  # they are always returned
    "detokenize": (True, False),
    "output_kind": (0, 1, 2),  # `stream` decides
}
# These describe the caller, or are hints for a provider's cache. No reply depends on them.
_LABELS = (
    *("user", "metadata", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_TEMPLATE_FIELDS = (
    *("add_generation_prompt", "continue_final_message"),
    *("enable_thinking", "reasoning_effort"),
)

# For the OpenAPI spec alone: a template may take other roles and keys.
_MESSAGE = {
    "type": "object",
    "properties": {
        "role": {"type": "string", "examples": ["system", "user", "assistant", "tool"]},
        "content": {"type": ["string", "array", "null"]},
        "tool_calls": {"type": "array", "items": {"type": "object"}},
    },
    "required": ["role", "content"],
}
Message = Annotated[Json, WithJsonSchema(_MESSAGE)]


class VllmExtras(Strict):
    """vLLM's sampling fields that are not among our options."""

    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    truncate_prompt_tokens: int | None = Field(None, ge=1)
    routed_experts_prompt_start: int = Field(0, ge=0)
    include_stop_str_in_output: bool = False
    structured_outputs: dict[str, Any] = Field(default_factory=dict)


class VllmSamplingParams(VllmExtras):
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)


class StreamOptions(Strict):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: bool | None = False  # OpenAI's padding, which we never send


def split(kind: type[F], body: Json) -> tuple[F, Json]:
    """The route's own fields, and the rest."""
    for key, values in _NEUTRAL.items():
        if key in body and body[key] not in values:
            raise InvalidRequest(f"{key}: only {values[0]!r} is supported", key)
    for key in _LABELS:
        check_size(body.get(key), key, MAX_LABEL_SIZE)
    taken = {*kind.model_fields, *_NEUTRAL, *_LABELS}
    fields = parse(kind, {key: value for key, value in body.items() if key in kind.model_fields})
    return fields, {key: value for key, value in body.items() if key not in taken}


def take_session(request: Request, body: Json) -> Json:
    """The `session` option, if the base URL, vLLM's field or its header gives one."""
    field = body.pop("session_id", None)
    name = request.scope.get(SESSION_IN_URL) or field or request.headers.get("x-session-id")
    return {"session": name} if name else {}


def gather_template_variables(given: Json, tool_format: ToolFormatName) -> None:
    """Move the fields that are template variables into `chat_template_kwargs`."""
    name = "chat_template_kwargs"
    variables = decoded(given.get(name, {}), name)
    if not isinstance(variables, dict):
        raise InvalidRequest(f"{name} must be an object", name)
    taken = OWN_OPTIONS.get(str(given.get("decoding")), ())
    fields = [key for key in _TEMPLATE_FIELDS if key in given and key not in taken]
    given[name] = {key: given.pop(key) for key in fields} | variables
    if tool_format != "auto":
        given[name][formats.VARIABLE] = tool_format


def to_options(given: Json, extras: VllmExtras, model: str) -> Options:
    """`given["model"]` is the base model's name or a policy's, with `@N` for a fixed version."""
    given = dict(given)
    name = given.pop("model", model)
    if not isinstance(name, str):
        raise InvalidRequest(f"model must be a string, not {name!r:.80}", "model")
    check_size(name, "model", MAX_NAME_CHARS)
    selected = _select(name, model)
    if clash := [key for key in selected if given.get(key, selected[key]) != selected[key]]:
        raise InvalidRequest(f"{clash[0]} contradicts model, {name!r}", clash[0])
    for key, value in extras.structured_outputs.items():
        if value is not None and value is not False:
            constrain(given, *_structured(key, value), by="structured_outputs")
    return parse(Options, given | selected)


def constrain(given: Json, option: str, value: Any, *, by: str) -> None:
    if option in given:
        raise InvalidRequest(f"{by}: the output has a constraint already", by)
    given[option] = value


def decoded(value: Any, name: str) -> Any:
    """For a field that may hold its JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}", name) from None


def schema(*kinds: type[BaseModel], without: tuple[str, ...] = ()) -> Json:
    """The JSON schema of one object that has the fields of all `kinds`."""
    properties: Json = {}
    required = []
    if Options in kinds:  # it takes these as its extra keys
        kinds += (DecoderOptions,)
    for kind in kinds:
        own = kind.model_json_schema()
        properties |= _inline(own["properties"], own.get("$defs", {}))
        required += own.get("required", [])
    properties = {key: value for key, value in properties.items() if key not in without}
    closed = {"type": "object", "additionalProperties": False}
    return {**closed, "properties": properties, "required": required}


def request_schema(*kinds: type[BaseModel], without: tuple[str, ...] = ()) -> Json:
    """For a route's `openapi_extra`. Routes read their bodies themselves, within a limit."""
    content = {"application/json": {"schema": schema(*kinds, without=without)}}
    return {"requestBody": {"content": content}}


def _inline(node: Any, definitions: Json) -> Any:
    """In an OpenAPI spec, a `$ref` would point at the spec's root and not at the schema's."""
    if isinstance(node, list):
        return [_inline(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline(definitions[node["$ref"].rpartition("/")[2]], definitions)
    return {key: _inline(value, definitions) for key, value in node.items()}


def _select(name: str, model: str) -> Json:
    selected: Json = {}
    if name != model and (match := re.fullmatch(r"(.+)@([0-9]{1,18})", name)):
        name, selected["version"] = match[1], int(match[2])
    if name.startswith(f"{model}+"):
        selected["model"] = name
    elif name not in (model, ""):
        selected["policy"] = name
    return selected


def _structured(key: str, value: Any) -> tuple[str, Any]:
    name = "structured_outputs"
    if key == "json_object":
        return "json_schema", {"type": "object"}
    if key not in _STRUCTURED:
        raise InvalidRequest(f"{name}.{key} is not supported", name)
    return _STRUCTURED[key], decoded(value, name) if key == "json" else value
