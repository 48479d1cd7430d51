"""Checks a caller's prompts and puts them in the form that crosses the wire."""

import copy
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rollgraph.arrays import appended
from rollgraph.errors import InvalidRequest
from rollgraph.protocol.options import Options, parse
from rollgraph.protocol.wire import Input, PromptRequest
from rollgraph.types import Group, Prompt, Rollout

# What a continued rollout holds already was made under these.
_FIXED = (
    *("n", "model", "policy", "images", "decoding", "logprobs_mode", "top_logprobs"),
    *("sampling_mask", "routed_experts", "skip_special_tokens"),
)


def prompt_requests(
    prompts: Any, options: Mapping[str, Any]
) -> tuple[list[PromptRequest], list[Any]]:
    """One request per prompt, and each one's metadata, which stays with the caller."""
    if isinstance(prompts, str | Prompt | Mapping) or not isinstance(prompts, Iterable):
        raise InvalidRequest("prompts must be a list; for one prompt, pass [prompt]", "prompts")
    shared: Options | None = None
    result, metadata = [], []
    for index, item in enumerate(prompts):
        prompt = item if isinstance(item, Prompt) else Prompt(item)
        if not prompt.options:
            own = shared = shared or parse(Options, options)
        try:
            if prompt.options:
                own = parse(Options, {**options, **prompt.options})
            result.append(PromptRequest(index, plain_input(prompt.input), own))
        except InvalidRequest as error:
            raise InvalidRequest(f"prompts[{index}]: {error}", error.param) from None
        metadata.append(prompt.metadata)
    return result, metadata


def continuations(groups: list[Group], options: Mapping[str, Any]) -> list[PromptRequest]:
    """Requests that go on with the unfinished rollouts of `groups`.

    An option that is None leaves the group's own value.
    """
    options = {name: value for name, value in options.items() if value is not None}
    result = []
    for index, group in enumerate(groups):
        if not isinstance(group, Group):
            raise InvalidRequest(f"groups[{index}] is not a Group", "groups")
        # These belong to the call that made the group. Its prompt is token ids by now.
        spent = dict.fromkeys(("version", "deadline_s", "first", "tools", "chat_template_kwargs"))
        own = parse(Options, {**group.options, **spent, "n": len(group.rollouts), **options})
        before = {"routed_experts": False, **group.options, "n": len(group.rollouts)}
        for fixed in _FIXED:
            if getattr(own, fixed) != before.get(fixed):
                raise InvalidRequest(f"{fixed} cannot change when rollouts are continued", fixed)
        rollouts = group.rollouts
        if own.routed_experts:
            _check_routing(group, index)
            # These arrays could exceed the limit on a request. Only a session's record needs them.
            if not own.session:
                rollouts = [replace(rollout, routed_experts=None) for rollout in rollouts]
        rollouts = copy.deepcopy(rollouts)
        for rollout in rollouts:
            if rollout.finish_reason not in ("stop", "length"):
                rollout.finish_reason = rollout.error = None
        result.append(
            PromptRequest(index, group.prompt_token_ids, own, group.repeat, rollouts=rollouts)
        )
    return result


def restore_routing(continued: Rollout, before: Rollout) -> None:
    """The positions that had their experts before keep them."""
    known, fresh = before.routed_experts, continued.routed_experts
    if known is not None:
        later = known[:0] if fresh is None else fresh[len(known) :]
        continued.routed_experts = appended(known, later)


def _check_routing(group: Group, index: int) -> None:
    for rollout in filter(lambda rollout: rollout.token_ids, group.rollouts):
        positions = len(group.prompt_token_ids) + len(rollout.token_ids) - 1
        if rollout.routed_experts is None or len(rollout.routed_experts) != positions:
            raise InvalidRequest(
                f"groups[{index}]: a rollout lacks the routed_experts of its {positions} positions",
                "routed_experts",
            )


def plain_input(prompt: Any) -> Input:
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"the text is not valid Unicode: {error}", "prompt") from None
        return prompt
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(m, Mapping) for m in prompt):
        return [dict(message) for message in prompt]
    try:
        return checked_ids(prompt, "prompt")
    except InvalidRequest:
        raise InvalidRequest(
            f"a prompt is a string, a list of token ids or a list of messages, not {prompt!r:.80}",
            "prompt",
        ) from None


def checked_ids(ids: Any, name: str) -> list[int]:
    """`ids` as a list of ints. Arrays and tensors will do."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    try:
        if isinstance(ids, str | bytes | Mapping):
            raise TypeError
        return [operator.index(token) for token in ids]
    except TypeError:
        raise InvalidRequest(f"{name} must be a list of token ids, not {ids!r:.80}", name) from None


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidRequest(f"{name} must be an integer, not {value!r:.80}", name) from None
