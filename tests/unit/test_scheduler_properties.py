"""The router's scheduler under any order of events, with simulated replicas."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from deployments.router.scheduling.scheduler import Scheduler
from tests.support.scheduling import EVERYWHERE, Caller, Replica, make_request

POLICIES = st.sampled_from(["a", "b"])


class Router(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler, self.callers = Scheduler(), [Caller(), Caller()]
        self.requests, self.replicas, self.names = [], [], map(str, itertools.count())

    @rule(
        caller=st.integers(0, 1),
        policy=POLICIES,
        n=st.integers(1, 6),
        length=st.integers(1, 5),
        priority=st.integers(0, 1),
        first=st.sampled_from([None, 1]),
        resumable=st.booleans(),
        tags=st.sampled_from([EVERYWHERE, frozenset({"slow"})]),
    )
    def submit(self, caller, **options):
        self.requests.append(make_request(self.callers[caller], **options))
        self.scheduler.submit(self.requests[-1])

    @rule(tag=st.sampled_from(["fast", "slow"]), capacity=st.integers(1, 4))
    def attach(self, tag, capacity):
        self.replicas.append(Replica(self.scheduler, next(self.names), tag, capacity))

    @rule()
    def assign(self):
        before = {
            sample
            for replica in self.scheduler.replicas.values()
            for sample in replica.samples.values()
        }
        self.scheduler.assign()
        for replica in self.scheduler.replicas.values():
            assert len(replica.samples) < 2 * replica.capacity
            assert len(replica.samples) >= replica.capacity or not any(
                map(replica.accepts, self.scheduler.queue.samples)
            )
            for sample in set(replica.samples.values()) - before:
                assert replica.tags & sample.request.eligible_tags
                assert not self.scheduler.gate.stops(sample.request)

    @precondition(lambda self: self.replicas)
    @rule(data=st.data(), dies=st.sampled_from([False, False, True]))
    def step_or_die(self, data, dies):
        simulated = data.draw(st.sampled_from(self.replicas))
        if dies:
            self.scheduler.vacate(simulated.replica, "killed")
            self.replicas.remove(simulated)
        simulated.step()  # a dead one's last report comes late
        if dies:
            self.scheduler.remove_replica(simulated.replica)

    @precondition(lambda self: self.scheduler.requests)
    @rule(data=st.data(), what=st.sampled_from(["end", "cut", "switch"]))
    def interrupt(self, data, what):
        request = data.draw(st.sampled_from(list(self.scheduler.requests)))
        newer = request.version._replace(number=request.version.number + 1)
        getattr(self.scheduler, what)(request, newer if what == "switch" else "abort")

    @precondition(lambda self: any(simulated.replica.samples for simulated in self.replicas))
    @rule(data=st.data())
    def move(self, data):
        samples = [
            sample for simulated in self.replicas for sample in simulated.replica.samples.values()
        ]
        host = data.draw(st.sampled_from(self.replicas))
        self.scheduler.move(data.draw(st.sampled_from(samples)), host.replica)

    @rule(policy=st.none() | POLICIES, mode=st.sampled_from([None, "abort", "wait", "keep"]))
    def hold_or_lift(self, policy, mode):
        if mode:
            self.scheduler.hold("pause", policy, mode)
        else:
            self.scheduler.lift(lambda hold: policy in (None, hold.policy))

    @invariant()
    def each_unfinished_rollout_is_in_exactly_one_place(self):
        scheduler = self.scheduler
        assert all(
            s.tags & u.request.eligible_tags
            for s in scheduler.replicas.values()
            for u in s.samples.values()
        )
        places = [
            sample for replica in scheduler.replicas.values() for sample in replica.samples.values()
        ]
        places += [
            sample for request in (*scheduler.queue, *scheduler.held) for sample in request.waiting
        ]
        unfinished = [
            u for request in self.requests for u in request.samples if not u.rollout.finish_reason
        ]
        assert Counter(places) == Counter(unfinished)
        assert scheduler.unfinished == len(unfinished)
        assert scheduler.waiting == sum(len(request.waiting) for request in scheduler.requests)
        held = sum(len(request.waiting) for request in scheduler.held)
        assert scheduler.is_idle() == (held == len(unfinished))
        assert scheduler.queue.samples.total() == sum(
            len(request.waiting) for request in scheduler.queue
        )

    def teardown(self):
        self.scheduler.lift(lambda hold: True)
        self.attach("slow", 4)
        for _ in range(30 * len(self.requests) + 1):
            self.scheduler.assign()
            for simulated in self.replicas:
                simulated.step()
        assert not (self.scheduler.requests or self.scheduler.unfinished or self.scheduler._running)
        for request in self.requests:
            assert request.caller.done[request] == 1
            for sample in request.samples:
                rollout = sample.rollout
                assert request.caller.tokens[sample] == rollout.token_ids
                spans = rollout.weight_versions
                assert rollout.token_ids == [
                    100 * s.version + t for s in spans for t in range(s.start, s.end)
                ]
                assert [token % 100 for token in rollout.token_ids] == list(
                    range(len(rollout.token_ids))
                )
                assert (rollout.finish_reason == "length") == (
                    len(rollout.token_ids) == request.spec.sampling.max_tokens
                )
                assert (rollout.finish_reason == "error") == bool(rollout.error)


TestRouter = Router.TestCase
TestRouter.settings = settings(max_examples=300, derandomize=True, deadline=None)


def test_policies_of_equal_priority_share_a_replica():
    scheduler = Scheduler()
    for policy, count in [("a", 50), ("b", 5)]:
        for _ in range(count):
            scheduler.submit(make_request(Caller(), policy))
    simulated = Replica(scheduler, "r", capacity=8)
    scheduler.assign()
    assert Counter(
        sample.request.version.policy for sample in simulated.replica.samples.values()
    ) == {
        "a": 4,
        "b": 4,
    }


def test_a_slow_and_a_fast_replica_finish_together():
    scheduler, caller = Scheduler(), Caller()
    for _ in range(100):
        scheduler.submit(make_request(caller, n=4, length=5))
    fast, slow = Replica(scheduler, "fast"), Replica(scheduler, "slow")
    for tick in itertools.count():
        scheduler.assign()
        for simulated in (fast, slow)[: 2 if tick % 4 == 0 else 1]:
            simulated.step()
        if not scheduler.requests:
            break
    assert tick <= 100 * 5 / 1.25 + 4 * 5  # the bound, plus one group on the slow one


def test_an_option_that_cannot_be_continued_starts_again_if_nothing_was_delivered():
    for stream, reason, length in [(False, "length", 3), (True, "error", 1)]:
        scheduler, caller = Scheduler(), Caller()
        caller.stream = stream
        scheduler.submit(request := make_request(caller, resumable=False))
        first, second = Replica(scheduler, "first"), Replica(scheduler, "second")
        scheduler.assign()
        first.step()
        scheduler.vacate(first.replica, "killed")
        for _ in range(3):
            scheduler.assign()
            second.step()
        [sample] = request.samples
        assert (sample.rollout.finish_reason, len(sample.rollout.token_ids)) == (reason, length)
        assert len(sample.rollout.weight_versions) == 1


def test_a_hold_for_an_update_lets_accepted_work_end_unless_it_follows_updates():
    scheduler, caller = Scheduler(), Caller()
    simulated = Replica(scheduler, "r")
    scheduler.submit(accepted := make_request(caller))
    scheduler.submit(follower := make_request(caller, on_update="switch"))
    scheduler.assign()
    hold = scheduler.hold("update", None, "wait")
    scheduler.submit(late := make_request(caller))
    for _ in range(3):
        assert not scheduler.is_idle()
        scheduler.assign()
        simulated.step()
    assert scheduler.is_idle()
    assert (set(caller.done), set(scheduler.held)) == ({accepted}, {follower, late})
    assert not scheduler.gate.pauses  # so neither `resume` nor a restarted router meets it
    scheduler.lift(lambda one: one is hold)
    assert set(scheduler.queue) == {follower, late}
