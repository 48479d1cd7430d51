"""What the APIs that are translated to chat share: their fields, and the walk through a reply."""

import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from typing import Any, ClassVar, Literal, NoReturn

from starlette.responses import Response, StreamingResponse

from deployments.ingress.gateway import Gateway, without_nulls
from deployments.ingress.responses import Json
from rollgraph.errors import InvalidRequest, RollgraphError

TextKind = Literal["reasoning", "text"]
Events = Iterator[Json]

# A translation has these in its own form. Any other field of chat's reply is passed on.
_TRANSLATED = {"id", "object", "created", "model", "usage", "choices", "index", "delta", "message"}
_ONE_FOR_EACH_TOKEN = ("token_ids", "logprobs", "sampling_mask", "forced")


def chat_fields(gateway: Gateway, translated: Json, extra: Json) -> Json:
    """A request for chat: what was `translated`, and the `extra` fields, which are our options."""
    translated = without_nulls(translated)
    if translated.get("stream"):  # so that the counts are known from the first chunk on
        translated["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    if extra.get("n", 1) != 1:
        raise InvalidRequest("n: a reply of this API holds one rollout", "n")
    for key in extra.keys() & translated.keys():
        raise InvalidRequest(f"{key:.200}: another field of this request sets it already", key)
    # These APIs have a place for reasoning, so their clients do not expect it in the text.
    return {"reasoning_content": gateway.settings.reasoning_content or "auto"} | extra | translated


def unsupported(place: str, what: Any, supported: str) -> NoReturn:
    """`place` is a path in the body, such as `tools[2]`."""
    kind = what.get("type") if isinstance(what, dict) else what
    param = place.partition("[")[0].partition(".")[0]
    raise InvalidRequest(f"{place}: {kind!r:.80} is not supported here. Send {supported}", param)


def function_tool(name: str, description: Any, parameters: Any) -> Json:
    """As chat's clients write it, so that the model sees one prompt over every API."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": without_nulls(function)}


def function_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@contextlib.contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Make a refusal name the caller's field, and not the one of chat's that it became."""
    try:
        yield
    except InvalidRequest as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        message = re.sub(rf"\b{error.param}(?=:|\.\d)", name, str(error), count=1)
        raise type(error)(message, name) from None


class Translation(ABC):
    """Turns chat's reply into another API's: a series of blocks of reasoning, text and calls.

    A subclass yields its API's events, and builds its whole reply as it does so. A reply that is
    not streamed takes the same path, as one chunk.
    """

    id_prefix: ClassVar[str]

    def __init__(self) -> None:
        self._head: Json = {}  # chat's latest chunk, for its `id`, `model`, `created` and `usage`
        self._extras: Json = {}  # such as `weight_versions`, `token_ids` and `finish_reason`
        self._calls: list[Json] = []
        self._open: TextKind | None = None
        self._pieces: list[str] = []  # of the open block
        self._has_text = False

    def whole(self, reply: Json) -> Json:
        for _ in (*self._read(reply), *self._finish()):
            pass
        return self._reply()

    def stream(self, batches: AsyncGenerator[list[Json], None]) -> Response:
        def framed(events: Events) -> str:
            return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)

        async def frames() -> AsyncIterator[str]:
            try:
                async with contextlib.aclosing(batches):
                    async for chunks in batches:
                        yield "".join(framed(self._read(chunk)) for chunk in chunks)
                yield framed(self._finish())
            except RollgraphError as error:
                yield framed(self._fail(error))

        return StreamingResponse(frames(), media_type="text/event-stream")

    @abstractmethod
    def _begin(self) -> Events: ...

    @abstractmethod
    def _open_text(self, kind: TextKind) -> Events: ...

    @abstractmethod
    def _add_text(self, kind: TextKind, piece: str) -> Events: ...

    @abstractmethod
    def _close_text(self, kind: TextKind, text: str) -> Events: ...

    @abstractmethod
    def _call(self, id: str, name: str, arguments: str) -> Events: ...

    @abstractmethod
    def _end(self) -> Events: ...

    @abstractmethod
    def _fail(self, error: RollgraphError) -> Events: ...

    @abstractmethod
    def _reply(self) -> Json:
        """The whole reply, as far as it is known."""

    def _read(self, chunk: Json) -> Events:
        is_first, self._head = not self._head, chunk
        if is_first:
            yield from self._begin()
        self._keep_extras(chunk)
        for choice in chunk["choices"]:
            self._keep_extras(choice | {"logprobs": (choice["logprobs"] or {}).get("content")})
            message = choice["delta"] if "delta" in choice else choice["message"]
            if reasoning := message.get("reasoning_content"):
                yield from self._write("reasoning", reasoning)
            if text := message.get("content"):
                yield from self._write("text", text)
            # Calls come last, so that the blocks do not depend on where a stream was cut.
            self._calls += message.get("tool_calls", [])

    def _keep_extras(self, fields: Json) -> None:
        for key, value in without_nulls(fields).items():
            if key in _ONE_FOR_EACH_TOKEN:
                self._extras.setdefault(key, []).extend(value)
            elif key not in _TRANSLATED:
                self._extras[key] = value

    def _write(self, kind: TextKind, piece: str) -> Events:
        if kind != self._open:
            yield from self._close()
            self._open = kind
            self._has_text |= kind == "text"
            yield from self._open_text(kind)
        self._pieces.append(piece)
        yield from self._add_text(kind, piece)

    def _close(self) -> Events:
        if self._open:
            yield from self._close_text(self._open, "".join(self._pieces))
        self._open, self._pieces = None, []

    def _finish(self) -> Events:
        if not (self._has_text or self._calls):  # or an agent would have no turn to send back
            yield from self._write("text", "")
        yield from self._close()
        for call in self._calls:
            yield from self._call(call["id"], **call["function"])
        yield from self._end()
