"""A step on simulated replicas, placed by the real router: python -m benchmarks.simulation"""

import argparse
import heapq
import math
import random
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from deployments.backends.base import SamplingParams
from deployments.protocol import Commands, Progress
from deployments.router.request import GenerateSpec, Request, SampleState
from deployments.router.scheduling.replica_state import ReplicaState
from deployments.router.scheduling.scheduler import Scheduler
from deployments.router.scheduling.stragglers import Stragglers
from rollgraph import Rollout
from rollgraph.protocol.options import Options
from weights.adapter import VersionKey

PROMPTS_PER_REPLICA, N, PROMPT_TOKENS, MAX_TOKENS = 16, 16, 300, 4096
MEDIAN_TOKENS, SPREAD_BETWEEN, SPREAD_WITHIN = 600, 0.8, 0.4  # log-normal
CAPACITY, SPEEDS = 64, (1, 1, 0.75, 0.5)
FIXED_S, PER_SEQUENCE_S, PREFILL_S = 0.010, 0.00015, 0.00003  # at speed 1
TICK_S = 0.03  # messages travel once a tick, as replicas report at most that often
REPORT_TICKS, REVIEW_TICKS = 50, 33
TAGS = frozenset({"simulated"})

Step = list[list[int]]  # each prompt's true lengths, which the router never sees


def draw_step(typical: list[float], rng: random.Random) -> Step:
    return [
        [min(MAX_TOKENS, math.ceil(rng.lognormvariate(mu, SPREAD_WITHIN))) for _ in range(N)]
        for mu in typical
    ]


def lower_bound(step: Step, speeds: list[float]) -> float:
    """The longer of: all work in full batches, and the longest rollout alone on the best."""
    per_token_s = FIXED_S / CAPACITY + PER_SEQUENCE_S
    work_s = sum(map(sum, step)) * per_token_s + len(step) * PROMPT_TOKENS * PREFILL_S
    alone_s = max(map(max, step)) * (FIXED_S + PER_SEQUENCE_S) + PROMPT_TOKENS * PREFILL_S
    return max(work_s / sum(speeds), alone_s / max(speeds))


@dataclass
class _Running:
    ends_at: int  # in steps of its replica
    reported_at: int


class Engine:
    """Continuous batching, in which a step's time grows with its batch."""

    def __init__(self, speed: float) -> None:
        self.speed = speed
        self.running: dict[int, _Running] = {}
        self.waiting: deque[tuple[int, int, int]] = deque()  # id, tokens to prefill, and to sample
        self._ends: list[tuple[int, int]] = []
        self._steps, self._spare_s = 0, 0.0

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add_group(self, ids: Iterable[int], lengths: Iterable[int], done: Iterable[int]) -> None:
        """Fresh samples share a prefill. A continuation computes everything again."""
        for place, (id, length, known) in enumerate(zip(ids, lengths, done, strict=True)):
            prefill = PROMPT_TOKENS + known if known or not place else 0
            self.waiting.append((id, prefill, length - known))

    def tick(self) -> list[tuple[int, int]]:
        """The sequences that ended, each with its unreported tokens."""
        ended = []
        self._spare_s += TICK_S * self.speed
        while True:
            while self.waiting and len(self.running) < CAPACITY:
                id, prefill, left = self.waiting.popleft()
                self._spare_s -= prefill * PREFILL_S
                self.running[id] = _Running(self._steps + left, self._steps)
                heapq.heappush(self._ends, (self._steps + left, id))
            step_s = FIXED_S + PER_SEQUENCE_S * len(self.running)
            if not self.running:
                self._spare_s = 0
            if self._spare_s < step_s:
                return ended
            self._spare_s, self._steps = self._spare_s - step_s, self._steps + 1
            while self._ends and self._ends[0][0] <= self._steps:
                if (id := heapq.heappop(self._ends)[1]) in self.running:
                    ended.append((id, self.drop(id)))

    def news(self, id: int) -> int:
        own = self.running[id]
        count, own.reported_at = self._steps - own.reported_at, self._steps
        return count

    def drop(self, id: int) -> int:
        if id not in self.running:
            self.waiting = deque(entry for entry in self.waiting if entry[0] != id)
            return 0
        count = self.news(id)
        del self.running[id]
        return count


def round_robin(step: Step, speeds: list[float]) -> float:
    """Deals all the groups out at once."""
    engines = [Engine(speed) for speed in speeds]
    for index, lengths in enumerate(step):
        engines[index % len(engines)].add_group(range(index * N, index * N + N), lengths, [0] * N)
    return _until_idle(engines, lambda: False)


def least_loaded(step: Step, speeds: list[float]) -> float:
    """Holds the groups back, and gives the next to the emptiest replica that has room."""
    engines, groups = [Engine(speed) for speed in speeds], deque(enumerate(step))

    def refill() -> bool:
        while groups and len(engine := min(engines, key=len)) < CAPACITY:
            index, lengths = groups.popleft()
            engine.add_group(range(index * N, index * N + N), lengths, [0] * N)
        return bool(groups)

    return _until_idle(engines, refill)


def _until_idle(engines: list[Engine], refill: Callable[[], bool]) -> float:
    ticks = 0
    while refill() or any(engines):
        ticks += 1
        for engine in engines:
            engine.tick()
    return ticks * TICK_S


class Graph:
    """The router's own scheduler and mover, which remember what earlier steps showed them."""

    stream = False

    def __init__(self, speeds: list[float]) -> None:
        self.scheduler, self._ticks, self._version = Scheduler(), 0, 0
        self._stragglers = Stragglers(self.scheduler)
        self._engines = {
            ReplicaState(str(i), str(i), CAPACITY, TAGS): Engine(speed)
            for i, speed in enumerate(speeds)
        }
        for replica in self._engines:
            self.scheduler.add_replica(replica)

    def accepted(self, request: Request) -> None:
        pass

    def progressed(self, sample: SampleState, delta: Rollout) -> None:
        if delta.finish_reason:
            assert (
                len(sample.rollout.token_ids)
                == self._step[sample.request.spec.index][sample.number]
            )

    def finished(self, request: Request) -> None:
        request.samples = []

    def run(self, step: Step) -> float:
        self._step, began = step, self._ticks
        self._version += 1
        version = VersionKey("default", self._version)
        for index in range(len(step)):
            spec = GenerateSpec(
                index=index,
                prompt=[index] * PROMPT_TOKENS,
                options=Options(n=N),
                wanted_version=version,
                eligible_tags=TAGS,
                resumable_tags=TAGS,
                sampling=SamplingParams(max_tokens=MAX_TOKENS, end_token_ids=frozenset({0})),
            )
            request = Request(spec, self, [Rollout() for _ in range(N)])
            request.version = version
            self.scheduler.submit(request)
        while self.scheduler.requests:
            self._ticks += 1
            if self._ticks % REVIEW_TICKS == 0:
                self._stragglers.review()
            self.scheduler.assign()
            for place, (replica, engine) in enumerate(self._engines.items()):
                if news := self._tick(replica, engine, (self._ticks + place) % REPORT_TICKS == 0):
                    self._stragglers.note(replica, news, self._ticks * TICK_S)
                    self.scheduler.report(replica, news)
        return (self._ticks - began) * TICK_S

    def _tick(self, replica: ReplicaState, engine: Engine, report_all: bool) -> list[Progress]:
        def gained(count: int, ended: bool = False) -> Rollout:
            return Rollout(token_ids=[1] * count, finish_reason="stop" if ended else None)

        news = []
        if commands := replica.commands:
            replica.commands = Commands()
            for work in commands.assignments:
                samples = [replica.samples[id] for id in work.task.ids]
                lengths = [
                    self._step[sample.request.spec.index][sample.number] for sample in samples
                ]
                engine.add_group(
                    work.task.ids, lengths, [len(u.rollout.token_ids) for u in samples]
                )
            news += [
                Progress(id, gained(engine.drop(id)), returned=True) for id in commands.preempt
            ]
        news += [Progress(id, gained(count, ended=True)) for id, count in engine.tick()]
        if report_all:
            news += [Progress(id, gained(n)) for id in engine.running if (n := engine.news(id))]
        return news


def simulate(replicas: int, seed: int) -> dict[str, float]:
    """Step times over the lower bound. Seen prompts have new lengths, from the same spread."""
    rng, speeds = random.Random(seed), [SPEEDS[i % len(SPEEDS)] for i in range(replicas)]
    prompts = range(replicas * PROMPTS_PER_REPLICA)
    typical = [rng.gauss(math.log(MEDIAN_TOKENS), SPREAD_BETWEEN) for _ in prompts]
    first, second, graph = draw_step(typical, rng), draw_step(typical, rng), Graph(speeds)
    bound = lower_bound(first, speeds)
    return {
        "Round-robin": round_robin(first, speeds) / bound,
        "Least-loaded": least_loaded(first, speeds) / bound,
        "rollgraph, new prompts": graph.run(first) / bound,
        "rollgraph, prompts seen once": graph.run(second) / lower_bound(second, speeds),
        "Moves per rollout": graph.scheduler.moves / (2 * N * len(prompts)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    for row, replicas in enumerate(args.replicas):
        runs = [simulate(replicas, seed) for seed in range(args.seeds)]
        if not row:
            print("| Simulated replicas |", " | ".join(runs[0]), "|\n" + "|---" * 6 + "|")
        medians = (f"{statistics.median(run[name] for run in runs):.2f}" for name in runs[0])
        print(f"| {replicas} |", " | ".join(medians), "|", flush=True)


if __name__ == "__main__":
    main()
