"""Imports the large libraries, which is most of a deployment's start-up."""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def for_good() -> Iterator[None]:
    """Spare the collector what is imported here: it would walk it again and again, for nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or native libraries report their objects as leaks
        gc.enable()


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """transformers imports torch if it finds it. A tokenizer needs none of it."""
    if "torch" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
