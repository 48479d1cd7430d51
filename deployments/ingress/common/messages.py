"""A chat's messages and template variables, as a request's body gives them."""

from typing import Annotated

from pydantic import WithJsonSchema

from deployments import tool_formats
from deployments.config import ToolFormatName
from deployments.ingress.common.bodies import decoded
from deployments.ingress.responses import Json
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.decoding import OWN_OPTIONS

TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "reasoning_effort")

# For the OpenAPI spec alone: a template may take other roles and keys.
_MESSAGE = {
    "type": "object",
    "properties": {
        "role": {"type": "string", "examples": ["system", "user", "assistant", "tool"]},
        "content": {"type": ["string", "array", "null"]},
        "tool_calls": {"type": "array", "items": {"type": "object"}},
    },
    "required": ["role", "content"],
}
Message = Annotated[Json, WithJsonSchema(_MESSAGE)]


def gather_template_variables(given: Json, tool_format: ToolFormatName) -> None:
    """Move the fields that are template variables into `chat_template_kwargs`."""
    name = "chat_template_kwargs"
    variables = decoded(given.get(name, {}), name)
    if not isinstance(variables, dict):
        raise InvalidRequest(f"{name} must be an object", name)
    taken = OWN_OPTIONS.get(str(given.get("decoding")), ())
    fields = [key for key in TEMPLATE_FIELDS if key in given and key not in taken]
    given[name] = {key: given.pop(key) for key in fields} | variables
    if tool_format != "auto":
        given[name][tool_formats.VARIABLE] = tool_format
