"""Makes a request of each row, with its conversation and its tools as their author wrote them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rollgraph.cli.files import cells
from rollgraph.cli.files.padding import Padding, encoded_key
from rollgraph.cli.files.rows import JSON_SUFFIXES, PromptFile
from rollgraph.cli.files.tables import fold
from rollgraph.errors import InvalidRequest

_OBJECTS = re.compile(r"""\s*\[\s*['"]?\{""")
_SPEAKER = re.compile(r"""['"](role|from)\\?['"]\s*:""")


class Request(NamedTuple):
    prompt: Any  # text, messages or token ids
    options: dict[str, Any]  # those that the row sets for itself


def requests(file: PromptFile, raw: bool) -> list[Request]:
    """Text becomes one user turn, unless it is `raw`."""
    prompts = _prompts(file)
    _refuse_encoded(file, file.column, prompts)
    names = {fold(name): name for row in file.rows for name in row.fields if name != file.column}
    options = {}
    if name := names.get("tools"):
        tools = _each(file, name, _tools, _values(file, name))
        _refuse_encoded(file, name, tools)
        options["tools"] = _unpadded_tools(file, name, tools)
    if name := names.get("chat_template_kwargs"):
        options["chat_template_kwargs"] = _each(file, name, _variables, _values(file, name))
    prompts = _unpadded_calls(file, prompts, options.get("tools") or [[]] * len(prompts))
    return [
        Request(
            [{"role": "user", "content": prompt}]
            if isinstance(prompt, str) and not raw
            else prompt,
            {option: values[index] for option, values in options.items() if values[index]},
        )
        for index, prompt in enumerate(prompts)
    ]


def _values(file: PromptFile, name: str) -> list[Any]:
    return [row.fields.get(name) for row in file.rows]


def _each(file: PromptFile, name: str, read: Callable[..., Any], *columns: list[Any]) -> list[Any]:
    """Calls `read` on each row's values. A ValueError says what is wrong with the column `name`."""
    results = []
    for row, *values in zip(file.rows, *columns, strict=True):
        try:
            results.append(read(*values))
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{file.path}: {row.place}: {name!r} {error}") from None
    return results


def _prompts(file: PromptFile) -> list[Any]:
    values = _values(file, file.column)
    column = fold(file.column)
    lists, plain = list[str](), list[str]()
    for row, value in zip(file.rows, values, strict=True):
        if isinstance(value, str) and value.strip():
            (lists if _is_list(value, column) else plain).append(row.place)
    # JSON has lists of its own, so there a string among other text is text too.
    if lists and plain and file.path.suffix.lower() not in JSON_SUFFIXES:
        raise InvalidRequest(
            f"{file.path}: {lists[0]}: {file.column!r} looks like a list, but {plain[0]} has "
            "text or a list that was cut short; JSON Lines can hold both kinds"
        )
    return _each(file, file.column, lambda value: _prompt(value, as_list=not plain), values)


def _is_list(text: str, column: str) -> bool:
    """Whether some text is a saved list of messages or of token ids."""
    if column == "messages" or column.endswith("_ids"):
        return text.lstrip().startswith("[")
    return bool(_OBJECTS.match(text) and text.rstrip().endswith("]") and _SPEAKER.search(text))


def _prompt(value: Any, as_list: bool) -> Any:
    if _is_blank(value):
        raise ValueError("is empty")
    if isinstance(value, str) and not as_list:
        return value
    prompt = _opened(value)
    if not isinstance(prompt, list) or not prompt:
        raise ValueError(f"is {value!r:.40}, not text")
    if all(type(item) is int for item in prompt):
        return prompt
    return [_message(item) for item in prompt]


def _message(value: Any) -> dict[str, Any]:
    message = _opened(value)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"has {value!r:.60}, which is not a message with a role")
    if _is_blank(calls := message.get("tool_calls")):
        return message
    if not isinstance(calls := _opened(calls), list):
        raise ValueError(f"has {calls!r:.60} for tool_calls, not a list")
    return message | {"tool_calls": [_opened_at(call, ("function",)) for call in calls]}


def _tools(value: Any) -> list[Any]:
    tools = [] if _is_blank(value) else _opened(value) or []
    if isinstance(tools, list):
        tools = [_opened_at(tool, ("function", "parameters", "properties")) for tool in tools]
        if all(isinstance(tool, dict) for tool in tools):
            return tools
    raise ValueError(f"is {value!r:.60}, not a list of tools; if it is other data, rename it")


def _variables(value: Any) -> dict[str, Any]:
    variables = {} if _is_blank(value) else _opened(value) or {}
    if not isinstance(variables, dict):
        raise ValueError(f"is {value!r:.60}, not an object")
    return {name: variable for name, variable in variables.items() if variable is not None}


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _opened(value: Any) -> Any:
    """The list or object, if the value is one that was saved as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", "null")):
        return cells.parse(value)
    return value


def _opened_at(value: Any, path: tuple[str, ...]) -> Any:
    """The same, and for each object down `path`. `datasets` saves any of them as JSON text."""
    value = _opened(value)
    if not isinstance(value, dict) or not path:
        return value
    key, rest = path[0], path[1:]
    if key not in value:
        return _opened_at(value, rest)
    inner = _opened_at(value[key], rest)
    if key == "properties" and isinstance(inner, dict):
        inner = {name: _opened_at(schema, path) for name, schema in inner.items()}
    return value | {key: inner}


def _unpadded_tools(file: PromptFile, name: str, tools: list[Any]) -> list[Any]:
    padding = Padding(tools)
    as_text = any(isinstance(value, str) for value in _values(file, name))
    if padding.shows or (file.table is not None and not as_text):
        return _each(file, name, padding.remove, tools)
    return tools


def _unpadded_calls(file: PromptFile, prompts: list[Any], tools: list[Any]) -> list[Any]:
    """The router drops the nulls of a message itself, so only those in its calls matter."""
    messages = [m for p in prompts if isinstance(p, list) for m in p if isinstance(m, dict)]
    # Only Arrow gives the key `tool_calls` to every message, even to the user's.
    if not messages or not all("tool_calls" in message for message in messages):
        return prompts
    padding = Padding(call for message in messages for call in message["tool_calls"] or [])

    def restore(message: Any, offered: list[Any]) -> Any:
        if not isinstance(message, dict) or not message["tool_calls"]:
            return message
        calls = [padding.remove(c, _call_schema(c, offered)) for c in message["tool_calls"]]
        return message | {"tool_calls": calls}

    def restore_all(prompt: Any, offered: list[Any]) -> Any:
        return prompt if isinstance(prompt, str) else [restore(m, offered) for m in prompt]

    return _each(file, file.column, restore_all, prompts, tools)


def _call_schema(call: Any, tools: list[Any]) -> dict[str, Any] | None:
    """A schema of the whole call, which has the called tool's parameters for its arguments."""
    for tool in tools:
        match call, tool:
            case (
                {"function": {"name": called}},
                {"function": {"name": name, "parameters": parameters}},
            ) if name == called:
                return {"properties": {"function": {"properties": {"arguments": parameters}}}}
    return None


def _refuse_encoded(file: PromptFile, name: str, values: list[Any]) -> None:
    """CSV loses the mark that `datasets` puts on a value that it saved as JSON text."""
    if file.path.suffix.lower() in (".csv", ".tsv") and (key := encoded_key(values)):
        raise InvalidRequest(
            f"{file.path}: {file.rows[0].place}: in {name!r}, each {key!r} may be text or JSON; "
            "save the file as Parquet or JSON Lines"
        )
