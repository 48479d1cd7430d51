"""Tells a file that is not there from one that cannot be used just now."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from rollgraph.process.log import get_logger

PAUSES_S = (0.05, 0.25, 1.0)  # between the tries
# Trying again cannot mend these. Any other error, such as too many open files, may pass.
MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

logger = get_logger()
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
