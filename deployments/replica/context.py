"""Fits work to an engine whose context is shorter than the router knew when it admitted that."""

from dataclasses import replace

from deployments.backends.base import Generation, Task
from rollgraph.errors import PromptTooLong


def within_context(task: Task, max_model_len: int) -> Task:
    """The task with the `max_tokens` that admission would have given it."""
    if not isinstance(task, Generation):
        if len(task.token_ids) > max_model_len:
            raise PromptTooLong.of(len(task.token_ids), max_model_len, "sequences")
        return task
    sampling = task.sampling
    room = max_model_len - len(task.prompt)
    if sampling.max_tokens <= room:
        return task
    if (sampled := max(len(sample.token_ids) for sample in task.samples)) >= room:
        raise PromptTooLong.of(len(task.prompt) + sampled, max_model_len, "prompt")
    cut = replace(sampling, max_tokens=room, min_tokens=min(sampling.min_tokens, room))
    return replace(task, sampling=cut)
