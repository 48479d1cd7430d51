"""Numpy arrays as fields of messages: how they are sent as JSON, compared and grown."""

import base64
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import GetPydanticSchema
from pydantic_core import core_schema

_GROWTH = 1.25


def to_json(array: NDArray[Any]) -> dict[str, Any]:
    """`data` is the base64 of the values, little-endian and in row order."""
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    text = base64.b64encode(data).decode()
    return {"data": text, "shape": list(array.shape), "dtype": array.dtype.name}


def from_json(value: Any) -> NDArray[Any]:
    try:
        dtype = np.dtype(str(value["dtype"]))
        if dtype.kind not in "biuf":
            raise ValueError(f"{dtype} is not a type of number")
        data = base64.b64decode(value["data"], validate=True)
        return np.frombuffer(data, dtype.newbyteorder("<")).reshape(value["shape"]).astype(dtype)
    except (LookupError, TypeError, ValueError, SyntaxError) as error:
        raise ValueError(f"not an array with data, shape and dtype: {error}") from None


_SCHEMA = core_schema.no_info_plain_validator_function(
    from_json, serialization=core_schema.plain_serializer_function_ser_schema(to_json)
)
Array = Annotated[NDArray[Any], GetPydanticSchema(lambda *_: _SCHEMA)]
"""An array that crosses both transports as its bytes."""


class WithArrays:
    """A base for a dataclass that has arrays among its fields. Declare it with `eq=False`."""

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(_equal(value, getattr(other, name)) for name, value in vars(self).items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ray hands out read-only views of its object store, which would keep that memory held."""
        vars(self).update(state)
        for name, value in state.items():
            if isinstance(value, np.ndarray) and not value.flags.writeable:
                vars(self)[name] = value.copy()


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    return bool(one == other)


class _Room(bytearray):
    """The memory behind a growing array, of which `used` bytes are taken."""

    used = 0


def appended(head: NDArray[Any] | None, tail: NDArray[Any]) -> NDArray[Any]:
    """The rows of `head`, then those of `tail`. Neither changes.

    The result has spare memory behind it, so a run of appends takes linear time.
    """
    head = tail[:0] if head is None else head
    shape = len(head) + len(tail), *head.shape[1:]
    size = head.nbytes + tail.size * head.itemsize
    room: object = head.base
    # If more is used than `head` has, another array has grown from it already.
    if isinstance(room, _Room) and room.used == head.nbytes and size <= len(room):
        whole: NDArray[Any] = np.ndarray(shape, head.dtype, room)
    else:
        room = _Room(max(size, int(_GROWTH * head.nbytes)))
        whole = np.ndarray(shape, head.dtype, room)
        whole[: len(head)] = head
    whole[len(head) :] = tail
    room.used = size
    return whole
