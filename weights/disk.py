"""Work on files that may fail for a while, or must not stop halfway."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from rollgraph.errors import Unavailable
from rollgraph.process.log import get_logger

PAUSES_S = (0.05, 0.25, 1.0)  # between the tries
# Trying again cannot mend these. Any other error, such as too many open files, may pass.
MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

logger = get_logger()
P = ParamSpec("P")
T = TypeVar("T")


def with_retries(work: Callable[..., T], *args: Any) -> T:
    """Do some work on files, and try it again if that may help. It must be safe to repeat."""
    for pause_s in PAUSES_S:
        try:
            return work(*args)
        except MISSING:
            raise
        except OSError as error:
            logger.warning("a file of weights cannot be used, and is tried again: %s", error)
            time.sleep(pause_s)
    return work(*args)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def as_unavailable(consequence: str) -> Iterator[None]:
    """Turn a failure of the disk into an error that a client understands."""
    try:
        yield
    except OSError as error:
        raise Unavailable(f"{consequence}: {error}") from None


def uninterrupted(method: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    """Let a coroutine run to its end even if its caller leaves, as its threads would."""

    @functools.wraps(method)
    async def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.shield(method(*args, **kwargs))

    return shielded
