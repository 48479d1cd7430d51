"""A reply of the Responses API, and the events that stream it."""

import itertools
import uuid
from typing import Any

from deployments.ingress.common.translation import Events, TextKind, Translation
from deployments.ingress.openai.responses.request import Body
from deployments.ingress.responses import Json
from deployments.vocabulary import Vocabulary
from rollgraph.errors import RollgraphError

_PART = {"reasoning": "reasoning_text", "text": "output_text"}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "reasoning")


class Reply(Translation):
    """Owns the response's output items. The last one is the one that is being written."""

    id_prefix = "resp"

    def __init__(self, body: Body, fields: Json, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._asked = {key: fields.get(key) for key in _ECHOED}
        self._asked |= body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"})
        self._vocabulary = vocabulary
        self._output: list[Json] = []
        self._status = "in_progress"
        self._error: Json | None = None
        self._reasoning_tokens = 0
        self._numbers = itertools.count()

    def _begin(self) -> Events:
        yield self._event("created", response=self._reply())
        yield self._event("in_progress", response=self._reply())

    def _open_text(self, kind: TextKind) -> Events:
        if kind == "text":
            yield self._add_item("msg", type="message", role="assistant", content=[])
        else:
            yield self._add_item("rs", type="reasoning", summary=[], content=[])
        yield self._part_event("content_part.added", part=_part(kind, ""))

    def _add_text(self, kind: TextKind, piece: str) -> Events:
        yield self._part_event(f"{_PART[kind]}.delta", delta=piece, logprobs=[])

    def _close_text(self, kind: TextKind, text: str) -> Events:
        part = _part(kind, text)
        if kind == "reasoning":
            self._reasoning_tokens += len(self._vocabulary.encode_piece(text))
        else:  # as in chat, they cover every sampled token, those of reasoning and calls too
            part["logprobs"] = self._extras.get("logprobs", [])
        yield self._part_event(f"{_PART[kind]}.done", text=text, logprobs=[])
        yield self._part_event("content_part.done", part=part)
        status = "incomplete" if kind == "text" and self._was_cut() else "completed"
        yield self._finish_item(content=[part], status=status)

    def _call(self, id: str, name: str, arguments: str) -> Events:
        yield self._add_item("fc", type="function_call", call_id=id, name=name, arguments="")
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._finish_item(arguments=arguments, status="completed")

    def _end(self) -> Events:
        self._status = "incomplete" if self._was_cut() else "completed"
        yield self._event(self._status, response=self._reply())

    def _fail(self, error: RollgraphError) -> Events:
        self._status, self._error = "failed", {"code": "server_error", "message": str(error)}
        yield self._event("failed", response=self._reply())

    def _reply(self) -> Json:
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return {
            **self._extras,
            **self._asked,
            "id": self._head["id"],
            "object": "response",
            "created_at": self._head["created"],
            "model": self._head["model"],
            "status": self._status,
            "error": self._error,
            "incomplete_details": details,
            "output": list(self._output),
            "store": False,
            "usage": None if self._status == "in_progress" else self._usage(),
        }

    def _was_cut(self) -> bool:
        return self._extras.get("finish_reason") in ("length", "deadline")

    def _usage(self) -> Json:
        usage = self._head["usage"]
        sampled, cached = usage["completion_tokens"], usage["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": sampled,
            "output_tokens_details": {"reasoning_tokens": min(self._reasoning_tokens, sampled)},
            "total_tokens": usage["total_tokens"],
        }

    def _add_item(self, prefix: str, **fields: Any) -> Json:
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._output.append(item)
        return self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _finish_item(self, **fields: Any) -> Json:
        item = self._output[-1] = self._output[-1] | fields
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _part_event(self, name: str, /, **fields: Any) -> Json:
        return self._item_event(name, content_index=0, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        index = len(self._output) - 1
        return self._event(name, output_index=index, item_id=self._output[index]["id"], **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _part(kind: TextKind, text: str) -> Json:
    part: Json = {"type": _PART[kind], "text": text}
    return part | {"annotations": []} if kind == "text" else part
