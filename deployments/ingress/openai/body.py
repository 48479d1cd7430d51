"""The fields that OpenAI's two routes share."""

import uuid
from typing import Any

from deployments.ingress.common.bodies import StreamOptions, VllmExtras, constrain
from deployments.ingress.responses import Json
from deployments.vocabulary import Vocabulary
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import Name


class CommonBody(VllmExtras):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    response_format: dict[str, Any] | None = None
    request_id: Name | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def streaming(self) -> StreamOptions | None:
        return self.stream_options if self.stream else None

    def head(self, prefix: str, model: Any) -> Json:
        return {"id": f"{prefix}-{self.request_id or uuid.uuid4().hex}", "model": model}

    def token_name(self, vocabulary: Vocabulary, token_id: int) -> str:
        if self.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return vocabulary.token_text(token_id)

    def apply_format(self, given: Json) -> None:
        """Add `response_format` to the options."""
        name = "response_format"
        match self.response_format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"}:
                constrain(given, "json_schema", {"type": "object"}, by=name)
            case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
                constrain(given, "json_schema", schema, by=name)
            case _:
                raise InvalidRequest(
                    f"{name}: its type must be text, json_object, or json_schema with "
                    "json_schema.schema",
                    name,
                )
