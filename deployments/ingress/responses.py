"""JSON and errors as HTTP responses."""

import json
from typing import Any

import pydantic_core
from starlette.responses import Response

from rollgraph import errors
from rollgraph.errors import RollgraphError

Json = dict[str, Any]

_STATUS: dict[type[RollgraphError], int] = {
    errors.InvalidRequest: 400,
    errors.InvalidAdapter: 400,
    errors.Unauthorized: 403,
    errors.UnknownSession: 404,
    errors.UnknownVersion: 404,
    errors.VersionConflict: 409,
    errors.Overloaded: 503,  # not 429, which TRL does not retry
    errors.Unavailable: 503,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    500: "api_error",
    503: "overloaded_error",
}


def to_json(content: Any) -> bytes:
    """With no spaces, renderers finds the routed experts in a reply, and need not parse them."""
    try:
        return pydantic_core.to_json(content, ensure_ascii=True)  # four times as fast as `json`
    except ValueError:  # It refuses half of a surrogate pair, which a file's name may have.
        return json.dumps(content, separators=(",", ":")).encode()


def json_response(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, _HEADERS.get(status), "application/json")


def status_of(error: RollgraphError) -> int:
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)


def error_body(error: RollgraphError) -> Json:
    """OpenAI's shape. By its `code`, our client raises the same class again."""
    kind = "invalid_request_error" if status_of(error) < 500 else "server_error"
    code = error.code()
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": code}}


def anthropic_error_body(error: RollgraphError, status: int) -> Json:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    body: Json = {"type": kind, "message": str(error)}
    if error.param == "thread":  # on this code, the client's tool runner goes on without one
        body["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": body}


def error_response(error: RollgraphError, status: int, path: str) -> Response:
    """In the shape that the clients of `path` read."""
    is_anthropic = "/v1/messages" in path
    body = anthropic_error_body(error, status) if is_anthropic else error_body(error)
    return json_response(body, status)
