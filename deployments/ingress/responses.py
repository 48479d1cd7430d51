"""JSON and errors as HTTP responses."""

import json
from typing import Any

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


def json_response(content: Any, status: int = 200) -> Response:
    # With no spaces, renderers finds the routed experts in a reply, and need not parse them.
    text = json.dumps(content, separators=(",", ":"))
    return Response(text, status, _HEADERS.get(status), "application/json")


def status_of(error: RollgraphError) -> int:
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)


def error_body(error: RollgraphError) -> Json:
    """OpenAI's shape. `code` is the Python class, which our client raises again."""
    kind = "invalid_request_error" if status_of(error) < 500 else "server_error"
    code = type(error).__name__
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": code}}
