"""Compiles a new grammar in a child process first, where it can do no harm.

llguidance recurses over a grammar, so a deep one overflows the stack, and ends the process. The
child runs this file as a script. It imports nothing of the project, so that it starts quickly.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

MAX_CPU_S = 5
MAX_MEMORY_MB = 1024
# An engine's thread has 2 MB or more, so what passes here is safe there.
MAX_STACK_MB = 1.5
MB = 1 << 20


def load_tokenizer(tokenizer_json: str, vocab_size: int, ends: list[int]) -> LLTokenizer:
    try:
        return LLTokenizer(tokenizer_json, vocab_size, ends or None)
    except ValueError:  # it has more tokens than the model
        return LLTokenizer(tokenizer_json, None, ends or None)


def compile_lark(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some mistakes show only now
    return matcher


class Trials:
    """Owns the child. One serves every grammar until it dies, and it ends with this process."""

    def __init__(self, *tokenizer_args: Any) -> None:
        """The arguments are those of `load_tokenizer`."""
        self._tokenizer_args = tokenizer_args
        self._child: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def run(self, grammar: str) -> tuple[str, str]:
        """The grammar in Lark, and its error, if it has one. `OSError` if no child can start."""
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._child = self._start()
            if answer := _ask(self._child, grammar):
                lark, error = json.loads(answer)
                return lark, error
            if self._child.wait() == -signal.SIGPROF:
                return "", f"it takes over {MAX_CPU_S} s to compile"
            return "", (
                f"it is too deep or too large to compile in {MAX_STACK_MB} MB of stack "
                f"and {MAX_MEMORY_MB} MB of memory"
            )

    def _start(self) -> "subprocess.Popen[str]":
        # Without -P, the packages beside this file would hide those of the same names.
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        weakref.finalize(self, child.kill)
        if not _ask(child, self._tokenizer_args):
            raise OSError(f"the process that compiles grammars ended with {child.wait()}")
        return child


def _ask(child: "subprocess.Popen[str]", question: Any) -> str:
    """The answer's line, which is empty if the child died."""
    assert child.stdin and child.stdout
    print(json.dumps(question), file=child.stdin, flush=True)
    return str(child.stdout.readline())


def _serve() -> None:
    tokenizer = load_tokenizer(*json.loads(sys.stdin.readline()))
    most = psutil.Process().memory_info().vms + MAX_MEMORY_MB * MB
    with contextlib.suppress(ValueError):  # macOS may refuse, and then only the time is capped
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)  # its signal ends the process
        try:
            lark = any_to_lark(json.loads(line))
            error = compile_lark(tokenizer, lark).get_error()
        except Exception as cause:  # the converter of GBNF raises bare exceptions
            lark, error = "", str(cause) or repr(cause)
        print(json.dumps([lark, error[:500]]), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(int(MAX_STACK_MB * MB))
    thread = threading.Thread(target=_serve)
    thread.start()
    thread.join()
