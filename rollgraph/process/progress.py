"""Lets code deep in a slow start say what it is doing, to whoever waits for that start."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Progress:
    """Owns the words for the current step, and passes each change on."""

    changed: Callable[[str], None] = lambda text: None
    text: str = ""

    def say(self, text: str) -> None:
        """Any thread may call this."""
        if text != self.text:
            self.text = text
            self.changed(text)


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


def listen(changed: Callable[[str], None]) -> None:
    """Hear of the steps in this context, and in its copies."""
    _current.set(Progress(changed))


def current() -> Progress:
    return _current.get() or Progress()


def say(text: str) -> None:
    current().say(text)


@contextlib.contextmanager
def step(text: str) -> Iterator[None]:
    """A part of a longer step, which goes on afterwards."""
    outer = current().text
    say(text)
    yield
    say(outer)
