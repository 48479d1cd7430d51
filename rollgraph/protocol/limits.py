"""The fixed limits of one request. Each is well above what a real one holds."""

from typing import Any

from rollgraph.errors import InvalidRequest

MAX_DEPTH = 100  # of any nesting: pickle, pydantic and Jinja recurse into it
MAX_NAME_CHARS = 4096
MAX_STOPS = 256
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 4096
MAX_LOGIT_BIASES = 300_000  # some callers bias the whole vocabulary
MAX_PREFILL_CHARS = 100_000
MAX_MESSAGES = 10_000
# A rollout's sampling masks may hold this many ids a token, on average, and the spare ones besides.
MAX_MASK_IDS = 2048
SPARE_MASK_IDS = 262_144
# These are sizes, as `check_size` counts them.
MAX_LABEL_SIZE = 65_536
MAX_OPTION_SIZE = 1_000_000
MAX_MESSAGES_SIZE = 16_000_000


def max_prompt_size(max_model_len: int) -> int:
    """In characters or token ids. It also bounds a prompt that is only counted, or cut down."""
    return max(1_000_000, 16 * max_model_len)


def check_size(value: Any, name: str, most: int) -> None:
    """A value's size is the characters of its strings plus the entries of its lists and dicts."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if not isinstance(item, str | list | tuple | dict):
                continue
            if (size := size + len(item)) > most:
                raise InvalidRequest(f"{name} has over {most} characters and entries", name)
            if isinstance(item, dict):
                below += item.values()
            if not isinstance(item, str):
                below += item
        if not (level := below):
            return
    raise InvalidRequest(f"{name} is nested more than {MAX_DEPTH} deep", name)
