"""How waits are shared out among their causes, and how a timeline is kept small."""

import pytest

from deployments.protocol import Start
from deployments.router import timeline
from deployments.router.account import Account
from deployments.router.scheduling.scheduler import Scheduler
from deployments.router.stopwatch import Stopwatch
from tests.support.scheduling import Caller, Replica, make_request


class Stage(Caller):
    """A scheduler whose clock moves only when it is told to."""

    def __init__(self, **tags):
        super().__init__()
        self.now, self.timings = 0.0, {}
        self.scheduler = Scheduler(clock=lambda: self.now)
        self.replicas = {name: Replica(self.scheduler, name, tag, 1) for name, tag in tags.items()}
        self.scheduler.assign()
        self.account = Account(self.scheduler, None)

    def finished(self, request):
        self.timings[request] = self.account.timings(request)

    def submit(self, **options):
        self.scheduler.submit(request := make_request(self, **options))
        self.scheduler.assign()
        return request

    def wait(self, seconds):
        self.scheduler.assign()
        self.now += seconds

    def lose(self, name, cause="killed"):
        replica = self.replicas.pop(name).replica
        self.scheduler.vacate(replica, cause)
        self.scheduler.remove_replica(replica)

    def finish(self):
        while self.scheduler.requests:
            self.scheduler.assign()
            for replica in self.replicas.values():
                replica.step()


@pytest.mark.parametrize(("cause", "lost_s"), [("killed", 5), (None, 0)])
def test_half_of_a_wait_is_put_down_to_losing_half_of_the_replicas(cause, lost_s):
    stage = Stage(a="fast", b="fast")
    stage.lose("b", cause)  # With no cause, it was scaled away.
    *_, last = (stage.submit() for _ in range(3))
    stage.wait(10)
    stage.replicas["c"] = Replica(stage.scheduler, "c", capacity=1)
    stage.wait(4)
    stage.finish()
    assert (stage.timings[last].lost_s, stage.timings[last].queued_s) == (lost_s, 14 - lost_s)


def test_a_loss_in_another_pool_explains_nothing():
    stage = Stage(a="fast", b="slow")
    stage.lose("b")
    _, last = (stage.submit(tags=frozenset({"fast"})) for _ in range(2))
    stage.wait(10)
    stage.finish()
    assert (stage.timings[last].lost_s, stage.timings[last].queued_s) == (0, 10)


def test_a_hang_is_charged_to_the_queue_behind_it_once_it_is_found():
    stage = Stage(a="fast")
    running, early = stage.submit(), stage.submit()
    stage.replicas["a"].step()
    stage.wait(2)
    stage.replicas["a"].step()
    stage.wait(50)
    late = stage.submit()
    stage.wait(10)
    stage.lose("a")
    stage.wait(30)
    stage.replicas["b"] = Replica(stage.scheduler, "b")
    stage.finish()
    seconds = [
        (timings.decode_s, timings.queued_s, timings.lost_s)
        for timings in map(stage.timings.get, (running, early, late))
    ]
    assert seconds == [(2, 0, 90), (0, 2, 90), (0, 0, 40)]


def test_a_rollout_that_is_kept_through_a_pause_decodes_on_both_sides_of_it():
    stage = Stage(a="fast")
    request = stage.submit(length=9)
    stage.replicas["a"].step()
    stage.wait(3)
    stage.scheduler.hold("pause", None, "keep")
    stage.replicas["a"].step()
    stage.wait(20)
    stage.scheduler.lift(lambda hold: True)
    stage.wait(0)
    stage.replicas["a"].step()
    stage.wait(4)
    stage.finish()
    timings = stage.timings[request]
    assert (timings.decode_s, timings.paused_s, timings.queued_s, timings.tokens) == (7, 20, 0, 9)


def test_a_timeline_is_bounded_and_keeps_its_widest_gap():
    stopwatches = []
    for place in range(5000):
        at = place + (1000 if place >= 2500 else 0)
        stopwatches.append(stopwatch := Stopwatch(rollouts=2))
        stint = stopwatch.placed(f"replica-{place % 4}", 2, at)
        stint.start, stint.first_token_at, stint.ended_at = Start(0, 1, 0), at + 1, at + 9
    spans = timeline.timeline(stopwatches, [], origin=0)
    decoding = [span for span in spans if span.kind == "decode"]
    assert len(spans) <= timeline.MAX_BARS
    assert sum(span.rollouts for span in decoding) == 10_000
    assert not [span for span in decoding if span.start_s < 3000 < span.end_s]
    assert max(span.end_s for span in decoding) == 6008
