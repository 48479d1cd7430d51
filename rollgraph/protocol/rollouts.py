"""Joins the parts of a rollout, which arrive a few tokens at a time."""

from collections.abc import Sequence
from typing import Any, TypeVar

from rollgraph.arrays import appended
from rollgraph.protocol.packed import Packed
from rollgraph.types import Rollout, Span

T = TypeVar("T")


def extend_optional(rollout: Rollout, name: str, items: list[Any]) -> None:
    """Append to one of the lists that a rollout has only on request."""
    if getattr(rollout, name) is None:
        setattr(rollout, name, [])
    getattr(rollout, name).extend(items)


def joined(
    head: list[T] | None, length: int, tail: Sequence[T] | None, count: int, usual: T
) -> list[T] | None:
    """`length` values of `head`, then `count` of `tail`. None stands for values that are `usual`.

    It changes `head` in place.
    """
    if head is None and tail is None:
        return None
    head = [usual] * length if head is None else head
    head[length:] = [usual] * count if tail is None else tail
    return head


def extend(rollout: Rollout, delta: Rollout) -> None:
    """Append `delta` to `rollout`, joining spans that touch."""
    length, count = len(rollout.token_ids), len(delta.token_ids)
    rollout.temperatures = joined(rollout.temperatures, length, delta.temperatures, count, 1.0)
    rollout.logprob_offsets = joined(
        rollout.logprob_offsets, length, delta.logprob_offsets, count, 0.0
    )
    if not length:
        rollout.token_ids = _empty_like(delta.token_ids)
        rollout.logprobs = _empty_like(delta.logprobs)
    rollout.token_ids.extend(delta.token_ids)
    rollout.logprobs.extend(delta.logprobs)
    rollout.text += delta.text
    for name in ("top_token_ids", "top_logprobs", "ranks", "sampling_mask", "forced"):
        if (items := getattr(delta, name)) is not None:
            extend_optional(rollout, name, items)
    if delta.routed_experts is not None:
        rollout.routed_experts = appended(rollout.routed_experts, delta.routed_experts)
    if delta.confidence is not None:
        rollout.confidence = delta.confidence
    spans = rollout.weight_versions
    for span in delta.weight_versions:
        if spans and (spans[-1].version, spans[-1].replica) == (span.version, span.replica):
            spans[-1] = Span(span.version, spans[-1].start, span.end, span.replica)
        else:
            spans.append(span)
    rollout.finish_reason = delta.finish_reason
    rollout.stop_reason = delta.stop_reason
    rollout.error = delta.error
    rollout.turn = delta.turn


def _empty_like(numbers: Any) -> Any:
    return Packed(numbers.typecode) if isinstance(numbers, Packed) else []
