"""What a chat template writes after a reply, found without rendering the whole history.

The template renders a short stand-in for the conversation, followed by the real new messages. Marks
in the stand-in show where the reply ends, and whether the template would keep its reasoning. So
this works for any template, and needs no table of families.
"""

import functools
import itertools
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from deployments.router.admission.call_style import Message
from deployments.router.admission.replies import Replies
from deployments.router.sessions.transcript import name_and_arguments
from deployments.vocabulary import Vocabulary
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import Options
from rollgraph.types import ForkReason

# They are random, so that no caller's text has them.
_QUESTION, _REPLY, _REASONING, _EARLIER_REASONING = (f"m{secrets.token_hex(8)}" for _ in range(4))
_ASKED = {"role": "user", "content": _QUESTION}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tool"}}


class CannotBridge(Exception):
    """The template does more than add to the conversation, so the prompt must be made anew."""

    def __init__(self, reason: ForkReason) -> None:
        self.reason = reason


class Bridge:
    """Owns what it has learned of how the template ends a turn."""

    def __init__(
        self,
        render: Callable[[list[Any], Options], str],
        replies: Replies,
        vocabulary: Vocabulary,
        end_token_ids: Iterable[int],
    ) -> None:
        self._render = render
        self._replies = replies
        self._vocabulary = vocabulary
        self._ends = {id: text for id in end_token_ids if (text := vocabulary.piece(id))}

    def is_end(self, token_id: int) -> bool:
        return token_id in self._ends

    def after(
        self,
        messages: list[Message],
        at: int,
        last_token_id: int,
        reasoned: Sequence[int],
        options: Options,
        whole: bool = False,
    ) -> str:
        """The text from the last token of the reply `messages[at]` to the end of the prompt.

        The messages whose indices are in `reasoned` have reasoning, which the template must keep.
        `whole` is for what a template may number, such as images: it renders all earlier messages.
        """
        new = messages[at + 1 :]
        before = [*_opening(messages), _ASKED]
        marks = {index: _REASONING if index == at else _EARLIER_REASONING for index in reasoned}
        for index in marks.keys() - {at}:
            earlier = self._stand_in(messages[index], "earlier", marks[index])
            before += [earlier, *_answers(earlier)]
        reply = self._stand_in(messages[at], _REPLY, marks.get(at))
        try:
            text = self._render([*before, reply, *new], options)
            asked = self._render(before, _with_prompt(options, True))
            closed = self._render([*before, reply], _with_prompt(options, False))
            if any(mark not in text for mark in marks.values()):
                raise CannotBridge("reasoning_dropped")
            _check_only_adds(text, asked, closed)
            if whole or ("tool_calls" in reply and self._counts_calls):
                text = self._render([*messages[:at], reply, *new], options)
                closed = self._render([*messages[:at], reply], _with_prompt(options, False))
        except InvalidRequest:  # If the messages are at fault, rendering them all will say so.
            raise CannotBridge("template") from None
        return self._from_end(_tail(text), _tail(closed), last_token_id, "tool_calls" in reply)

    def _from_end(self, text: str, closed: str, last_token_id: int, has_calls: bool) -> str:
        """Both texts start at the reply's last mark. `closed` has no new messages after it."""
        shared = len(os.path.commonprefix([text, closed]))  # noqa: RUF071 (these are not paths)
        reach = len(text) - len(text[shared:].lstrip())
        end = self._ends.get(last_token_id) or self._vocabulary.special.get(last_token_id)
        if end and 0 <= (place := text.find(end)) <= reach:
            return text[place + len(end) :]
        if has_calls:  # Skip what closes the last call, which the model has written itself.
            ends = filter(None, [self._closer, *self._ends.values()])
            places = [place for one in ends if 0 <= (place := text.find(one)) <= reach]
            if not places and shared < len(closed):
                raise CannotBridge("template")
            text = text[min(places, default=shared) :]
        # One end token stands for another, as gpt-oss's <|return|> does for <|end|>.
        return text.removeprefix(self._closer) if last_token_id in self._ends else text

    def _stand_in(self, message: Message, mark: str, reasoning: str | None) -> Message:
        """A reply of the same kind. The answers to its calls need their names and ids."""
        reply: Message = {"role": "assistant", "content": mark}
        if calls := message.get("tool_calls"):
            reply |= {"content": "", "tool_calls": [_marked(call, mark) for call in calls]}
        if not reasoning:
            return reply
        if self._replies.is_inline(message) or not self._has_reasoning_field:
            return reply | {"content": self._replies.inline(reasoning) + reply["content"]}
        return reply | {"reasoning_content": reasoning}

    @functools.cached_property
    def _closer(self) -> str:
        """The token with which the template ends an answer, if it has one."""
        chat = [_ASKED, {"role": "assistant", "content": _REPLY}]
        if not self._probe(chat, prompt=False).rpartition(_REPLY)[2].strip():
            return ""  # As in GLM, the next role's marker ends it.
        rest = self._probe([*chat, _ASKED]).rpartition(_REPLY)[2]
        first = "".join(map(self._vocabulary.piece, self._vocabulary.encode_piece(rest)[:1]))
        return "" if self._vocabulary.added_id(first) is None else first

    @functools.cached_property
    def _has_reasoning_field(self) -> bool:
        """Whether the template ever shows reasoning that comes apart from the content."""
        reply = {"role": "assistant", "content": _REPLY, "reasoning_content": _REASONING}
        call = reply | {"content": "", "tool_calls": [_marked(_CALL)]}
        texts = self._probe([_ASKED, reply], False), self._probe([_ASKED, call, *_answers(call)])
        return any(_REASONING in text for text in texts)

    @functools.cached_property
    def _counts_calls(self) -> bool:
        """Whether the template writes a later result in another way than the first."""
        cycles: list[Message] = []
        results = []
        for id in ("call0000a", "call0000b"):
            call = {"role": "assistant", "content": "", "tool_calls": [_marked(_CALL | {"id": id})]}
            cycles += [call, *_answers(call)]
            results.append(self._probe([_ASKED, *cycles]).rpartition(_REPLY)[2].replace(id, ""))
        return results[0] != results[1]

    def _probe(self, messages: list[Message], prompt: bool = True) -> str:
        """Empty if the template refuses such messages."""
        variables = {"enable_thinking": True, "add_generation_prompt": prompt}
        try:
            return self._render(messages, Options(chat_template_kwargs=variables))
        except InvalidRequest:
            return ""


def _opening(messages: list[Message]) -> Iterable[Message]:
    """The system messages, which some templates repeat or move."""
    return itertools.takewhile(lambda one: one.get("role") in ("system", "developer"), messages)


def _marked(call: Message, mark: str = _REPLY) -> Message:
    function = {"name": name_and_arguments(call)[0], "arguments": {"value": mark}}
    return {"id": call.get("id") or _CALL["id"], "type": "function", "function": function}


def _answers(reply: Message) -> list[Message]:
    results = [
        {"role": "tool", "tool_call_id": one["id"], "name": one["function"]["name"], "content": "x"}
        for one in reply.get("tool_calls", ())
    ]
    return results or [_ASKED]


def _with_prompt(options: Options, prompt: bool) -> Options:
    changes = {"add_generation_prompt": prompt, "continue_final_message": False}
    variables = (options.chat_template_kwargs or {}) | changes
    return options.model_copy(update={"chat_template_kwargs": variables})


def _check_only_adds(text: str, asked: str, closed: str) -> None:
    """A template may move a new message, or the tools, to a place before the reply's end."""
    same_start = text.partition(_QUESTION)[0] == asked.partition(_QUESTION)[0]
    if not same_start or text.split(_REPLY)[1:-1] != closed.split(_REPLY)[1:-1]:
        raise CannotBridge("template")


def _tail(text: str) -> str:
    _, found, tail = text.rpartition(_REPLY)
    if not found:
        raise CannotBridge("template")
    return tail
