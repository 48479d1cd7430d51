"""A reply of the Messages API, and the events that stream it."""

import json

from deployments.ingress.common.translation import Events, TextKind, Translation
from deployments.ingress.responses import Json, anthropic_error_body, status_of
from rollgraph.errors import RollgraphError

_BLOCK = {"reasoning": "thinking", "text": "text"}
# Some clients drop a thinking block whose signature is empty. The server never checks one.
_SIGNATURE = "unsigned"


class Reply(Translation):
    """Owns the message's finished blocks."""

    id_prefix = "msg"

    def __init__(self, max_model_len: int, max_tokens: int | None) -> None:
        super().__init__()
        self._max_model_len = max_model_len
        self._max_tokens = max_tokens
        self._blocks: list[Json] = []

    def _begin(self) -> Events:
        yield {"type": "message_start", "message": self._reply()}

    def _open_text(self, kind: TextKind) -> Events:
        yield self._start_block(_text_block(kind, ""))

    def _add_text(self, kind: TextKind, piece: str) -> Events:
        yield self._delta({"type": f"{_BLOCK[kind]}_delta", _BLOCK[kind]: piece})

    def _close_text(self, kind: TextKind, text: str) -> Events:
        if kind == "reasoning":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        yield self._stop_block(_text_block(kind, text))

    def _call(self, id: str, name: str, arguments: str) -> Events:
        block = {"type": "tool_use", "id": id, "name": name, "input": {}}
        yield self._start_block(block)
        yield self._delta({"type": "input_json_delta", "partial_json": arguments})
        yield self._stop_block(block | {"input": json.loads(arguments)})

    def _end(self) -> Events:
        end = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield self._own_fields() | end
        yield {"type": "message_stop"}

    def _fail(self, error: RollgraphError) -> Events:
        yield anthropic_error_body(error, status_of(error))

    def _reply(self) -> Json:
        return {
            **self._own_fields(),
            **self._ending(),
            "id": self._head["id"],
            "type": "message",
            "role": "assistant",
            "model": self._head["model"],
            "content": list(self._blocks),
            "usage": self._usage(),
        }

    def _own_fields(self) -> Json:
        """Anthropic's `stop_reason` means something else than chat's."""
        return {key: value for key, value in self._extras.items() if key != "stop_reason"}

    def _ending(self) -> Json:
        usage, stop = self._head["usage"], self._extras.get("stop_reason")
        match self._extras.get("finish_reason"):
            case None:
                reason = None
            case "tool_calls":
                reason = "tool_use"
            case "stop":
                reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
            case _:
                is_full = usage["total_tokens"] >= self._max_model_len
                is_early = usage["completion_tokens"] != self._max_tokens
                reason = "model_context_window_exceeded" if is_full and is_early else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        usage = self._head["usage"]
        return {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}

    def _start_block(self, block: Json) -> Json:
        return {"type": "content_block_start", "index": len(self._blocks), "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks), "delta": delta}

    def _stop_block(self, block: Json) -> Json:
        self._blocks.append(block)
        return {"type": "content_block_stop", "index": len(self._blocks) - 1}


def _text_block(kind: TextKind, text: str) -> Json:
    block = {"type": _BLOCK[kind], _BLOCK[kind]: text}
    return block | {"signature": _SIGNATURE} if kind == "reasoning" else block
