"""A replica's unfinished samples, and what they have gained since the last report."""

import time
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from deployments.backends.base import Generation, SampleError, Token
from deployments.detokenizer import Detokenizer
from deployments.protocol import Assignment, Progress
from rollgraph.protocol.limits import MAX_MASK_IDS, SPARE_MASK_IDS
from rollgraph.protocol.rollouts import extend_optional, joined
from weights.adapter import VersionKey

QUIET_S = 0.5
MASKS_TOO_LARGE = (
    f"sampling_mask: the masks hold over {MAX_MASK_IDS} ids a token; lower top_p, or set top_k"
)


@dataclass
class _Entry:
    work: Assignment
    text: Detokenizer | None = None
    count: int = 0
    skip_chars: int = 0
    finished: list[int] = field(default_factory=list)  # shared by the samples of one work
    reported: bool = False
    mask_room: int = SPARE_MASK_IDS


class OutputProcessor:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._live: dict[int, _Entry] = {}
        self._unsent: dict[int, tuple[Progress, _Entry, float]] = {}
        self.urgent = False  # someone is waiting for what is unsent

    @property
    def live_ids(self) -> set[int]:
        return set(self._live)

    def __len__(self) -> int:
        return len(self._live)

    def versions(self) -> set[VersionKey]:
        return {entry.work.task.version for entry in self._live.values()}

    def open(self, work: Assignment) -> None:
        task = work.task
        if not isinstance(task, Generation) or work.rules is None:
            self._live[task.ids[0]] = _Entry(work)
            return
        finished: list[int] = []
        for sample in task.samples:
            text = Detokenizer(self._tokenizer, task.prompt, work.rules)
            for token_id in sample.token_ids:  # a stop string may span the seam
                text.add(token_id, may_stop=False)
            sent = work.sent_chars.get(sample.id, 0)
            self._live[sample.id] = _Entry(work, text, len(sample.token_ids), sent, finished)

    def record(self, results: list[Token | SampleError]) -> set[int]:
        """Note a step's results. Returns the ids that the engine must drop."""
        dropped, spare = set(), set()
        for result in results:
            if (entry := self._live.get(result.id)) is None:
                continue
            gained = self._progress(result.id).gained
            if isinstance(result, Token) and result.mask:
                entry.mask_room += MAX_MASK_IDS - len(result.mask)
            if isinstance(result, SampleError):
                gained.finish_reason, gained.error = "error", result.message
            elif entry.mask_room < 0:
                gained.finish_reason, gained.error = "error", MASKS_TOO_LARGE
            else:
                self._append(entry, result)
            self.urgent |= entry.work.stream
            if gained.finish_reason:
                del self._live[result.id]
                dropped.add(result.id)
                self.urgent = True
                if gained.finish_reason != "error":
                    entry.finished.append(result.id)
                if len(entry.finished) == entry.work.enough:
                    spare.update(entry.work.task.ids)
        return dropped | self.hand_back(spare)

    def hand_back(self, ids: set[int]) -> set[int]:
        ids = ids & self._live.keys()
        for id in ids:
            self._progress(id).returned = self.urgent = True
            del self._live[id]
        return ids

    def take(self) -> list[Progress]:
        """What is worth sending. One rollout's end does not report all the others' few tokens."""
        now, taken, self.urgent = time.monotonic(), [], False
        for id, (progress, entry, since) in list(self._unsent.items()):
            if (
                id in self._live
                and entry.reported
                and not entry.work.stream
                and now - since < QUIET_S
            ):
                continue
            del self._unsent[id]
            taken.append(progress)
            entry.reported = True
            progress.age_s = now - since
            if entry.text:
                text, held = entry.text.take()
                if progress.gained.finish_reason:
                    text, held = text + held, ""
                progress.gained.text, progress.held_text = text[entry.skip_chars :], held
                entry.skip_chars = max(0, entry.skip_chars - len(text))
        return taken

    def _progress(self, id: int) -> Progress:
        if id not in self._unsent:
            self._unsent[id] = Progress(id), self._live[id], time.monotonic()
        return self._unsent[id][0]

    def _append(self, entry: _Entry, token: Token) -> None:
        gained, task = self._progress(token.id).gained, entry.work.task
        length = len(gained.token_ids)
        if token.temperature != 1 or gained.temperatures:
            gained.temperatures = joined(gained.temperatures, length, [token.temperature], 1, 1.0)
        if token.offset != 0 or gained.logprob_offsets:
            gained.logprob_offsets = joined(gained.logprob_offsets, length, [token.offset], 1, 0.0)
        gained.token_ids.append(token.token_id)
        gained.logprobs.append(token.logprob)
        if token.top_token_ids is not None:
            extend_optional(gained, "top_token_ids", [token.top_token_ids])
            extend_optional(gained, "top_logprobs", [token.top_logprobs])
            extend_optional(gained, "ranks", [token.rank])
        if token.mask is not None:
            extend_optional(gained, "sampling_mask", [token.mask])
        if token.forced is not None:
            extend_optional(gained, "forced", [token.forced])
        if token.confidence is not None:
            gained.confidence = token.confidence
        gained.finish_reason = token.finish
        entry.count += 1
        if token.finish == "stop":  # a stop token has no text, as in vLLM
            gained.stop_reason = token.token_id
        elif entry.text and isinstance(task, Generation):
            stop = entry.text.add(token.token_id, entry.count > task.sampling.min_tokens)
            if stop is not None:
                gained.finish_reason, gained.stop_reason = "stop", stop
