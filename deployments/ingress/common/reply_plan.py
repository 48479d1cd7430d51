"""What every chat API asks before it samples: which options to use, and how to read the reply."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from deployments.backends.grammar import directive, rule
from deployments.ingress.common.reasoning import plan_reasoning
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json
from deployments.replies import formats
from deployments.replies.forcing import Grammar
from deployments.replies.formats import ToolFormat
from deployments.replies.parser import MessageParser, Parts, ThoughtTo
from deployments.replies.readers import ToolCall
from deployments.replies.schemas import Schemas
from deployments.replies.thoughts import Thought
from deployments.vocabulary import Vocabulary
from rollgraph.errors import InvalidRequest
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
    reasoning_content: bool | Literal["auto"] | None = None,
) -> ReplyPlan:
    """The arguments are as in a chat completion. `reasoning_content` defaults to the config's."""
    served = await gateway.served()
    schemas = _schemas(options)
    forced = _forced(tool_choice, options, schemas)
    format = None
    if schemas and tool_choice != "none":
        asked = (options.chat_template_kwargs or {}).get(formats.VARIABLE, "auto")
        format = formats.choose(asked, served.reply_style.tool_format)
        _check_names(format, schemas)
    wanted = gateway.settings.reasoning_content if reasoning_content is None else reasoning_content
    reasoning = await plan_reasoning(gateway, messages, options, wanted, has_calls=bool(format))
    if reasoning is None:
        return ReplyPlan(options, partial(MessageParser, (), {}), None)
    thought, freedom = reasoning.thought, reasoning.under_constraint

    grammar, answer = Grammar(served.vocabulary), None
    if format and forced:
        several = parallel_tool_calls and tool_choice == "required"
        answer = grammar.calls(format, forced, several, served.model.end_token_ids)
        if format.lead and not freedom:
            answer = f"({grammar.literal(format.lead)})? {answer}"
    elif ((reasoning.apart and freedom) or thought.answer) and (own := rule(options)):
        answer = f"{grammar.literal(thought.answer)} {grammar.rule(own)}"

    changes: Json = {}
    thought_to: ThoughtTo = "reasoning" if reasoning.apart else "content"
    if answer:
        before = grammar.thought(thought, freedom, bool(forced)) if freedom else ""
        text = grammar.text(f"{before} {answer}") + directive(options, served.vocabulary.markers_in)
        changes = dict.fromkeys(CONSTRAINTS) | {"grammar": text}
        thought_to = "nowhere" if freedom == "ended" else thought_to
    if _has_special_markers(served.vocabulary, format, thought):
        changes["skip_special_tokens"] = False

    blocks = format.blocks if format else ()
    parser = partial(MessageParser, blocks, schemas, thought, reasoning.has_begun, thought_to)
    plan = ReplyPlan(options, parser, (options.constraint or "tools") if answer else None)
    with plan.naming_errors():
        return replace(plan, options=parse(Options, dict(options) | changes)) if changes else plan


def _has_special_markers(
    vocabulary: Vocabulary, format: ToolFormat | None, thought: Thought
) -> bool:
    """Whether the text would lack something that the parser must see."""
    texts = [thought.opening, thought.closing, *([format.call, *format.around] if format else [])]
    return any(p in vocabulary.special for text in texts for p in vocabulary.split_at_markers(text))


def _check_names(format: ToolFormat, schemas: Schemas) -> None:
    for name, schema in schemas.items():
        properties = schema.get("properties")
        for one in [name, *(properties if isinstance(properties, dict) else ())]:
            if not re.fullmatch(format.names, one):
                raise InvalidRequest(f"tools: the model's calls cannot spell {one!r:.80}", "tools")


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
