"""What every chat API asks before it samples: which options to use, and how to read the reply."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from deployments.backends.grammar import rule
from deployments.ingress.gateway import Gateway
from deployments.ingress.responses import Json
from deployments.replies import formats
from deployments.replies.forcing import Grammar, Thinking
from deployments.replies.formats import ToolFormat
from deployments.replies.parser import MessageParser, Parts, ThoughtTo
from deployments.replies.readers import ToolCall
from deployments.replies.schemas import Schemas
from deployments.replies.thoughts import THINK, THOUGHTS, Thought
from deployments.vocabulary import Vocabulary
from rollgraph.errors import InvalidRequest
from rollgraph.protocol import wire
from rollgraph.protocol.options import CONSTRAINTS, Options, parse

__all__ = ["MessageParser", "Parts", "ReplyPlan", "ToolCall", "plan_reply"]

_Start = Literal["open", "closed", "unsaid"]
"""What the prompt has done with the reply's thought."""
_THINKING_DECODERS = ("thinkdeeper", "autothink")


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
    vocabulary, style = served.vocabulary, served.reply_style
    schemas = _schemas(options)
    forced = _forced(tool_choice, options, schemas)
    format = None
    if schemas and tool_choice != "none":
        asked = (options.chat_template_kwargs or {}).get(formats.VARIABLE, "auto")
        format = formats.choose(asked, style.tool_format)
        _check_names(format, schemas)

    thinks_apart = options.decoding in _THINKING_DECODERS  # they write <think>, for any model
    thought = THINK if thinks_apart else THOUGHTS[style.thought or "think"]
    wanted = gateway.settings.reasoning_content if reasoning_content is None else reasoning_content
    splits = bool(style.thought or thinks_apart) if wanted == "auto" else wanted is True
    # Other markers than <think> are special tokens. Without them a thought runs into the answer.
    apart = splits or (thought is not THINK and options.skip_special_tokens)
    if not (apart or format):
        return ReplyPlan(options, partial(MessageParser, (), {}), None)
    start: _Start = "open" if thinks_apart else "unsaid"
    # gpt-oss's prompts never open a thought, and it is the only model with something after one.
    if not (thinks_apart or thought.after) and (splits or style.thought):
        start = await _start(gateway, messages, options, thought)
    thinking = start == "open" or (start == "unsaid" and wanted is True and thought is THINK)

    # Under a constraint, the model may think only if the caller asked for its reasoning.
    freedom: Thinking | None = None
    if thinking:
        freedom = "free" if splits or thinks_apart else "ended"
    elif splits and start == "unsaid":
        freedom = "optional"
    grammar, answer = Grammar(vocabulary), None
    if format and forced:
        several = parallel_tool_calls and tool_choice == "required"
        answer = grammar.calls(format, forced, several, served.model.end_token_ids)
        if format.lead and not freedom:
            answer = f"{grammar.literal(format.lead)}? {answer}"
    elif ((apart and freedom) or thought.answer) and (own := rule(options)):
        answer = f"{grammar.literal(thought.answer)} {grammar.rule(own)}"

    changes: Json = {}
    if answer:
        before = grammar.thought(thought, freedom, bool(forced)) if freedom else ""
        changes = dict.fromkeys(CONSTRAINTS) | {"grammar": grammar.text(f"{before} {answer}")}
    if _has_special_markers(vocabulary, format, thought):
        changes["skip_special_tokens"] = False

    thought_to: ThoughtTo = "reasoning" if apart else "content"
    if answer and freedom == "ended":
        thought_to = "nowhere"
    blocks = format.blocks if format else ()
    parser = partial(MessageParser, blocks, schemas, thought, thinking, thought_to)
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


async def _start(
    gateway: Gateway, messages: list[Any], options: Options, thought: Thought
) -> _Start:
    """The prompt's end tells, since a template opens or closes the thought itself."""
    opening, closing = thought.opening.strip(), thought.closing
    variables = gateway.settings.chat_template_kwargs | (options.chat_template_kwargs or {})
    if variables.get("continue_final_message"):
        begun = str(messages[-1].get("content"))
        return "open" if opening in begun and closing not in begun else "closed"
    # The turns in the middle do not change that end, and a long chat would pay for them each time.
    replies = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
    if replies and not options.images:
        messages = messages[: replies[0]] + messages[replies[-1] :]
    outside = options.model_copy(update={"session": None})
    prompt = await gateway.call(wire.TOKENIZE, wire.TokenizeRequest(messages, outside))
    end = (await gateway.served()).vocabulary.text(prompt[-32:]).rstrip()
    if end.endswith(opening):
        return "open"
    is_off = end.endswith(closing) or not variables.get("enable_thinking", True)
    return "closed" if is_off else "unsaid"
