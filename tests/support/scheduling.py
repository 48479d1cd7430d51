"""Stand-ins round the router's real scheduler."""

from collections import Counter

from deployments.backends.base import SamplingParams
from deployments.protocol import Commands, Progress
from deployments.router.request import GenerateSpec, Request
from deployments.router.scheduling.replica_state import ReplicaState
from rollgraph import Rollout
from rollgraph.protocol.options import Options
from weights.adapter import VersionKey

EVERYWHERE = frozenset({"fast", "slow"})


class Caller:
    stream = True

    def __init__(self):
        self.tokens, self.ends, self.done = {}, Counter(), Counter()

    def progressed(self, sample, delta):
        assert not self.ends[sample], "something came after a rollout's end"
        self.tokens.setdefault(sample, []).extend(delta.token_ids)
        self.ends[sample] += bool(delta.finish_reason)

    def finished(self, request):
        self.done[request] += 1


def make_request(
    caller,
    policy="a",
    length=3,
    tags=EVERYWHERE,
    resumable=True,
    prompt=(1,),
    ends=False,
    **options,
):
    """If it `ends`, its rollouts stop after as many tokens as its prompt's first id says."""
    spec = GenerateSpec(
        index=0,
        prompt=list(prompt),
        options=Options(policy=policy, **options),
        wanted_version=VersionKey(policy, 1),
        eligible_tags=tags,
        resumable_tags=tags if resumable else frozenset(),
        sampling=SamplingParams(
            max_tokens=length, end_token_ids=frozenset(prompt[:1] if ends else ())
        ),
    )
    request = Request(spec, caller, [Rollout() for _ in range(spec.options.n)])
    request.version = spec.wanted_version
    return request


class Replica:
    """Its token at position t under version v is 100 * v + t, so gaps and repeats show."""

    def __init__(self, scheduler, name, tag="fast", capacity=4):
        self.scheduler, self.live = scheduler, {}
        self.replica = ReplicaState(name, name, capacity, frozenset({tag}))
        scheduler.add_replica(self.replica)

    def step(self):
        commands, self.replica.commands = self.replica.commands, Commands()
        for work in commands.assignments:
            self.live |= {s.id: (work.task, len(s.token_ids)) for s in work.task.samples}
        reports = [
            Progress(id, returned=True) for id in commands.preempt if self.live.pop(id, None)
        ]
        for id, (task, count) in list(self.live.items()):
            finish = task.sampling.finish(count + 1, count + 1)
            token = 100 * task.version.number + count
            reports.append(
                Progress(id, Rollout(token_ids=[token], logprobs=[0.0], finish_reason=finish))
            )
            self.live[id] = task, count + 1
            if finish:
                del self.live[id]
        self.scheduler.report(self.replica, reports)
