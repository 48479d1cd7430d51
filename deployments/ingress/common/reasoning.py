"""Whether a chat's reply starts in a thought, and where that thought is to go."""

import contextlib
from dataclasses import dataclass
from typing import Any, Literal

from deployments.ingress.gateway import Gateway
from deployments.replies.forcing import Thinking
from deployments.replies.thoughts import THINK, THOUGHTS, Thought
from rollgraph.errors import InvalidRequest
from rollgraph.protocol import wire
from rollgraph.protocol.options import Options

_Start = Literal["open", "closed", "unsaid"]
"""What the prompt has done with the reply's thought."""


@dataclass(frozen=True)
class Reasoning:
    thought: Thought
    has_begun: bool  # the reply starts inside a thought
    apart: bool  # the thought is taken out of the content
    under_constraint: Thinking | None  # None: a constrained answer has no thought before it


async def plan_reasoning(
    gateway: Gateway,
    messages: list[Any],
    options: Options,
    wanted: bool | Literal["auto"],
    has_calls: bool,
) -> Reasoning | None:
    """None if the reply is only content. A thought that stays there still hides drafts of calls."""
    in_template = (await gateway.served()).reply_style.thought
    by_decoder = options.decoding in ("thinkdeeper", "autothink")  # they write <think> themselves
    thought = THOUGHTS[in_template] if in_template and not by_decoder else THINK
    asked = bool(in_template or by_decoder) if wanted == "auto" else wanted is True
    # Other markers than <think> are special tokens. Without them a thought runs into the answer.
    apart = asked or (thought is not THINK and options.skip_special_tokens)
    if not (apart or has_calls):
        return None

    start: _Start = "unsaid"
    if by_decoder:
        start = "open"
    elif asked or in_template:
        start = await _start(gateway, messages, options, thought)
    has_begun = start == "open" or (start == "unsaid" and wanted is True and thought is THINK)

    # Under a constraint, the model may think only if the caller asked for its reasoning.
    under_constraint: Thinking | None = None
    if has_begun:
        under_constraint = "free" if asked else "ended"
    elif asked and start == "unsaid":
        under_constraint = "optional"
    return Reasoning(thought, has_begun, apart, under_constraint)


async def _start(
    gateway: Gateway, messages: list[Any], options: Options, thought: Thought
) -> _Start:
    opening, closing = thought.opening.strip(), thought.closing
    variables = gateway.settings.chat_template_kwargs | (options.chat_template_kwargs or {})
    if variables.get("continue_final_message"):
        begun = str(messages[-1].get("content"))
        return "open" if opening in begun and closing not in begun else "closed"
    end = await _end_of_prompt(gateway, messages, options) if thought.in_prompt else ""
    if end.endswith(opening):
        return "open"
    is_off = end.endswith(closing) or not variables.get("enable_thinking", True)
    return "closed" if is_off else "unsaid"


async def _end_of_prompt(gateway: Gateway, messages: list[Any], options: Options) -> str:
    """The turns in the middle do not change it, and a long chat would pay for them each time."""
    vocabulary = (await gateway.served()).vocabulary
    outside = options.model_copy(update={"session": None})

    async def end_of(chat: list[Any]) -> str:
        prompt = await gateway.call(wire.TOKENIZE, wire.TokenizeRequest(chat, outside))
        return vocabulary.text(prompt[-32:]).rstrip()

    if replies := [at for at, one in enumerate(messages) if one.get("role") == "assistant"]:
        with contextlib.suppress(InvalidRequest):  # a refusal must be about the chat that was sent
            return await end_of(messages[: replies[0]] + messages[replies[-1] :])
    return await end_of(messages)
