"""Reads a list or an object that was saved as text: as JSON, or as Python or numpy prints it."""

import ast
import json
import re
import warnings
from typing import Any

_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
# The end of a value, and the space after it if another value follows with no comma.
_VALUE_END = re.compile(rf"""({_STRING}|[\d\]}}])(\s++(?=[\d\[{{'"-]))?""")


def parse(text: str) -> Any:
    """Raises ValueError unless the text holds the whole value. Nothing in it is run."""
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            # pandas writes a list as Python prints it. An array, as numpy does, has no commas.
            source = _VALUE_END.sub(lambda end: end[1] + ("," if end[2] else ""), text.strip())
            with warnings.catch_warnings(action="error"):  # about escapes that Python never prints
                return _value(ast.parse(source, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("is neither JSON nor a Python value; it may have been cut short") from None


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_value(k)): _value(v) for k, v in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("array"), [ast.List() as array]):
            elements = _value(array)
            if any(isinstance(element, float) for element in elements):
                raise ValueError("has numbers that numpy rounds; save the file as JSON Lines")
            return elements
    raise SyntaxError
