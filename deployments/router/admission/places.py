"""Finds where a prompt stands in its session, and encodes only what the session has not seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from deployments.router.admission.bridge import Bridge, CannotBridge
from deployments.router.admission.images import Image
from deployments.router.admission.prompt_tokenizer import PromptTokenizer, is_chat
from deployments.router.admission.replies import Replies
from deployments.router.sessions.history import History, Reader
from deployments.router.sessions.nodes import Line, Node, Question
from deployments.router.sessions.plan import Place
from deployments.router.sessions.transcript import Transcript, content_of, digest, is_reply
from deployments.settings import GraphSettings
from rollgraph.protocol.options import Options
from rollgraph.protocol.wire import Input
from rollgraph.types import ForkReason
from weights.model.info import ModelInfo

OPENING_CHARS = 64
# These variables say only how a prompt ends, so they may change from turn to turn.
_ENDINGS = ("add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class _Prompt:
    """What all the steps of one search need."""

    history: History
    options: Options
    line: Line
    images: Sequence[Image]
    image_digests: list[str]
    must_fit: bool

    def shows_images_of(self, node: Node) -> bool:
        return node.images == self.image_digests[: len(node.images)]

    def can_follow(self, node: Node) -> bool:
        return node.line == self.line and self.shows_images_of(node)


class _SentBack(NamedTuple):
    """A reply that is among a prompt's messages, and the chat that it answered."""

    node: Node
    asked: Question


class Places:
    """Owns the search. It only reads a history, apart from that one's caches."""

    def __init__(self, model: ModelInfo, settings: GraphSettings, prompts: PromptTokenizer) -> None:
        self._settings = settings
        self._prompts = prompts
        self._replies = Replies(prompts.reply_style)
        self._bridge = Bridge(
            prompts.render, self._replies, prompts.vocabulary, model.end_token_ids
        )

    def find(
        self,
        given: Input,
        options: Options,
        history: History,
        images: Sequence[Image],
        must_fit: bool,
    ) -> Place:
        line = options.policy, options.logprobs_mode or self._settings.logprobs_mode
        digests = [digest(image.data) for image in images]
        prompt = _Prompt(history, options, line, images, digests, must_fit)
        if is_chat(given):
            return self._of_chat(prompt, given)
        self._prompts.check_not_for_chat(options)
        if isinstance(given, str):
            return self._of_text(prompt, given, None, "prompt")
        return self._of_ids(prompt, self._prompts.encode(given, options))

    def _of_ids(self, prompt: _Prompt, given: list[int]) -> Place:
        ids, vocabulary = np.array(given, np.int32), self._prompts.vocabulary
        place = _place(prompt, prompt.history.begun_by(ids), None)
        start = place.base.end if place.base else 0
        text = vocabulary.spell(given[start:]) if start else vocabulary.text(given)
        return _noting_edit(replace(place, new_ids=ids[start:], new_text=text))

    def _of_text(self, prompt: _Prompt, text: str, after: Node | None, name: str) -> Place:
        """`text` follows the tokens of `after`. Where it spells later nodes, it has their ids."""
        new_images = prompt.images[len(after.images) if after else 0 :]
        spellings = [image.spelling.text for image in new_images]
        text = self._prompts.whole_text(text, name, spellings, prompt.must_fit)
        ends = prompt.history.spelled_by(text, after)
        place = _place(prompt, list(ends), after)
        if place.base:
            text = text[ends.get(place.base, 0) :]
            ids = self._prompts.later_ids(text, name)
        else:
            ids = self._prompts.first_ids(text, name, prompt.options)
        return _noting_edit(replace(place, new_ids=np.array(ids, np.int32), new_text=text))

    def _of_chat(self, prompt: _Prompt, messages: list[Any]) -> Place:
        history, options = prompt.history, prompt.options
        chat = history.last_transcript = history.last_transcript.followed_by(messages)
        variables = self._settings.chat_template_kwargs | (options.chat_template_kwargs or {})
        prefills = bool(variables.get("continue_final_message")) and is_reply(messages[-1])
        at = len(messages) - prefills
        fixed = sorted((key, value) for key, value in variables.items() if key not in _ENDINGS)
        setup = digest(repr([options.tools or None, fixed, bool(options.add_special_tokens)]))
        reader = Reader(setup, partial(self._replies.read, options=options))
        reasoned = partial(_reasoned, history, chat, reader)

        prefill = content_of(messages[-1]) if prefills else ""

        found = _sent_back(prompt, chat, reader)
        usable = [one for one in found if one.node.line == prompt.line and one.asked.setup == setup]
        if usable and usable[0].asked.at == at and self._is_cut_at(usable[0], prefill):
            node, asked = usable[0]
            return replace(_place(prompt, [], node), question=replace(asked, prefill=prefill))
        usable = [one for one in usable if one.asked.at < at]
        last = next((one for one in found if one.asked.at < at), None)

        keeps = options.keep_reasoning
        if keeps is None:
            keeps = last.asked.keep_reasoning if last else self._settings.keep_reasoning
        after, text, reason = self._rendered(prompt, messages, usable, None if keeps else reasoned)
        place = self._of_text(prompt, text, after, "messages")

        start = after.question.at + 1 if after and after.question else 0
        shown = (i for i in range(start, at) if self._replies.shows_reasoning(messages[i], text))
        question = Question(
            after=after.id if after else None,
            start=start,
            at=at,
            keys=chat.between(start, at),
            reasoning={i: chat.reasoning[i] for i in range(start, at) if i in chat.reasoning},
            setup=setup,
            prefill=prefill,
            opening=text.removesuffix(prefill)[-OPENING_CHARS:],
            first_reasoning=next(iter(reasoned(after) or shown), None),
            keep_reasoning=keeps,
        )
        place = replace(place, question=question)
        if place.base is not after and place.base and (not last or place.base.end >= last.node.end):
            return place  # The text led further than the messages did.
        if not last or last.asked.at < start:
            return _with_edit(place, messages[start:at])
        if last.node.line != prompt.line:
            reason = "policy_changed"
        elif last.asked.setup != setup:
            reason = "tools_changed"
        return replace(place, parent=last.node, reason=reason)

    def _rendered(
        self,
        prompt: _Prompt,
        messages: list[Any],
        usable: list[_SentBack],
        reasoned_in: Callable[[Node], list[int]] | None,
    ) -> tuple[Node | None, str, ForkReason | None]:
        """The last reply that the template lets the chat go on from, and the text after it.

        If that is not the last usable one, the third value says why. With no `reasoned_in`,
        reasoning stays whatever the template does.
        """
        reason: ForkReason | None = None
        for node, question in usable:
            reasoned = reasoned_in(node) if reasoned_in else []
            if reason and reasoned:
                continue
            try:
                text = self._bridge.after(
                    messages,
                    question.at,
                    int(node.ids[-1]),
                    reasoned,
                    prompt.options,
                    whole=0 < len(node.images) < len(prompt.images),
                )
            except CannotBridge as refusal:
                reason = reason or refusal.reason
                if refusal.reason == "template":
                    break
            else:
                return node, text, reason
        return None, self._prompts.render(messages, prompt.options), reason

    def _is_cut_at(self, reply: _SentBack, prefill: str) -> bool:
        """Whether `prefill` is exactly a reply that was cut short, and so can go on."""
        node, text = reply.node, reply.asked.prefill + reply.node.text
        return prefill in (text, text + node.stop) and not self._bridge.is_end(int(node.ids[-1]))


def _sent_back(prompt: _Prompt, chat: Transcript, reader: Reader) -> list[_SentBack]:
    """The last in the chat comes first, and of equal replies the newest."""
    nodes = filter(prompt.shows_images_of, reversed(prompt.history.sent_back(chat, reader)))
    found = [_SentBack(node, node.question) for node in nodes if node.question]
    return sorted(found, key=lambda one: one.asked.at, reverse=True)


def _place(prompt: _Prompt, found: list[Node], after: Node | None) -> Place:
    """After the longest of `found`, or else `after`. It has no new tokens yet."""
    found = sorted(filter(prompt.shows_images_of, found), key=lambda node: node.end)
    base = next(filter(prompt.can_follow, reversed(found)), after)
    forks = bool(found) and found[-1].end > (base.end if base else 0)
    return Place(
        history=prompt.history,
        base=base,
        parent=found[-1] if forks else base,
        reason="policy_changed" if forks else None,
        new_ids=np.empty(0, np.int32),
        new_text="",
        question=None,
        line=prompt.line,
        image_urls=[
            (name, prompt.history.image_urls.get(name) or image.url)
            for name, image in zip(prompt.image_digests, prompt.images, strict=True)
        ],
    )


def _reasoned(history: History, chat: Transcript, reader: Reader, node: Node | None) -> list[int]:
    """Of the messages with reasoning in a node's tokens: the first, and the node's own."""
    if not (node and node.question):
        return []
    first, at = node.question.first_reasoning, node.question.at
    has_own = (
        at in chat.reasoning or chat.between(at, at + 1) in history.readings(node, reader).reasoned
    )
    own = [at] if has_own else []
    return own if first is None else [first, *own]


def _with_edit(place: Place, new: list[Any]) -> Place:
    """A reply among the new messages is an edit, if the session has given another in its place."""
    history, parent = place.history, place.parent
    has_other = history.is_followed(parent) if parent else bool(history.nodes)
    return replace(place, reason="edited") if has_other and any(map(is_reply, new)) else place


def _noting_edit(place: Place) -> Place:
    """The same for tokens: they go past an earlier prompt, but not with its reply."""
    base, data = place.base.id if place.base else None, place.new_ids.tobytes()
    for node in place.history.nodes.values() if not place.reason else ():
        if node.base == base:
            asked = node.ids[: -len(node.logprobs)]
            if len(asked) < len(place.new_ids) and data.startswith(asked.data):
                return replace(place, reason="edited")
    return place
