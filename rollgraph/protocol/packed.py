"""Token ids and logprobs as the router holds them: with no Python object for each number."""

from array import array
from typing import Any

IDS, LOGPROBS = "i", "d"  # type codes


class Packed(array):  # type: ignore[type-arg]  # Python 3.11 cannot subscript it.
    """Stands in for a list of numbers. It equals that list, and is unpickled and copied as it.

    So whatever leaves the router has plain lists. Do not slice it: that gives a bare array.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return self.tolist() == (other.tolist() if isinstance(other, Packed) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return _as_list, (self.typecode, self.tobytes())

    def __copy__(self) -> Any:
        return self.tolist()

    def __deepcopy__(self, _memo: object) -> Any:
        return self.tolist()


def _as_list(typecode: str, data: bytes) -> list[Any]:
    return array(typecode, data).tolist()
