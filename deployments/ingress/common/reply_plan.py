"""What every chat API asks before it samples: which options to use, and how to read the reply."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from deployments import tool_formats
from deployments.backends.grammar import rule
from deployments.ingress.common import forcing
from deployments.ingress.common.parser import THINK, THINK_END, MessageParser, Parts
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json
from deployments.tool_formats import Schemas, ToolCall
from rollgraph.errors import InvalidRequest
from rollgraph.protocol import wire
from rollgraph.protocol.options import CONSTRAINTS, Options, parse

__all__ = ["MessageParser", "Parts", "ReplyPlan", "ToolCall", "plan_reply"]


@dataclass(frozen=True)
class ReplyPlan:
    options: Options  # to sample with
    parser: Callable[[], MessageParser]  # makes one for each choice
    grammar_source: str | None  # the field from which we made the options' grammar, if we did

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """The caller never saw our grammar, so an error in it names the field that it came from."""
        try:
            yield
        except InvalidRequest as error:
            if error.param != "grammar" or not (source := self.grammar_source):
                raise
            raise InvalidRequest(str(error).replace("grammar", source, 1), source) from None


async def plan_reply(
    gateway: Gateway,
    messages: list[Any],
    options: Options,
    *,
    tool_choice: str | Json = "auto",
    parallel_tool_calls: bool = True,
    reasoning_content: bool | None = None,
) -> ReplyPlan:
    """The arguments are as in a chat completion. `reasoning_content` defaults to the config's."""
    served = await gateway.served()
    vocabulary = served.vocabulary
    schemas = _schemas(options)
    name = (options.chat_template_kwargs or {}).get(tool_formats.VARIABLE, "auto")
    format = tool_formats.pick(name, served.chat_template)
    blocks = format.blocks if schemas and tool_choice != "none" else ()
    splits = gateway.settings.reasoning_content if reasoning_content is None else reasoning_content
    thinking = splits and await _starts_thinking(gateway, messages, options)

    changes: Json = {}
    if forced := _forced(tool_choice, options, schemas):
        several = parallel_tool_calls and tool_choice == "required"
        calls = forcing.calls_rule(format, forced, several, vocabulary)
        changes["grammar"] = forcing.grammar(calls, thinking, vocabulary)
    elif thinking and (own := rule(options)):  # the constraint is on the answer, not the thought
        changes = dict.fromkeys(CONSTRAINTS) | {"grammar": forcing.grammar(own, True, vocabulary)}
    markers = [block.opening for block in blocks if block.closing] + [THINK_END] * thinking
    if any(vocabulary.added_id(marker) in vocabulary.special for marker in markers):
        changes["skip_special_tokens"] = False

    source = (options.constraint or "tools") if "grammar" in changes else None
    plan = ReplyPlan(options, partial(MessageParser, thinking, blocks, schemas), source)
    with plan.naming_errors():
        final = parse(Options, dict(options) | changes) if changes else options
    return ReplyPlan(final, plan.parser, source)


def _schemas(options: Options) -> Schemas:
    schemas = {}
    for index, tool in enumerate(options.tools or []):
        match tool.get("function", tool):
            case {"name": str(name)} as function if re.fullmatch(r'[^"\\\s]+', name):
                schemas[name] = function.get("parameters") or {"additionalProperties": False}
                if isinstance(schemas[name], dict):
                    continue
        raise InvalidRequest(
            f"tools[{index}] must be a function, with a plain name and a schema for parameters",
            "tools",
        )
    return schemas


def _forced(choice: str | Json, options: Options, schemas: Schemas) -> Schemas:
    """The tools of which one must be called, if any."""
    match choice:
        case "auto" | "none":
            return {}
        case "required" if schemas:
            forced = schemas
        case {"type": "function", "function": {"name": str(name)}} if name in schemas:
            forced = {name: schemas[name]}
        case _:
            raise InvalidRequest(
                "tool_choice must be none or auto; or required or a function, with it in tools",
                "tool_choice",
            )
    if options.constraint:
        raise InvalidRequest("tool_choice: the output has a constraint already", "tool_choice")
    return forced


async def _starts_thinking(gateway: Gateway, messages: list[Any], options: Options) -> bool:
    """The prompt's end tells, since a template opens or closes the thought itself."""
    if options.decoding in ("thinkdeeper", "autothink"):
        return True
    prompt = await gateway.call(wire.TOKENIZE, wire.TokenizeRequest(messages, options))
    vocabulary = (await gateway.served()).vocabulary
    variables = gateway.settings.chat_template_kwargs | (options.chat_template_kwargs or {})
    if variables.get("continue_final_message"):
        begun = str(messages[-1].get("content"))
        return THINK in begun and THINK_END not in begun
    if (end := vocabulary.text(prompt[-8:]).rstrip()).endswith((THINK, THINK_END)):
        return end.endswith(THINK)
    return bool(variables.get("enable_thinking", True))
