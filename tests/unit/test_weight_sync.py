"""The router's choice of base weights, with simulated replicas and a simulated clock."""

from types import SimpleNamespace

import pytest

from deployments.protocol import Ack, Asleep, Serving
from deployments.router.fleet import weight_sync
from deployments.router.fleet.weight_sync import WeightSync
from deployments.router.scheduling.scheduler import Scheduler
from tests.support.scheduling import Caller, Replica, make_request
from weights.adapter import CONFIGURED, Base, VersionKey
from weights.api import Catalog

pytestmark = pytest.mark.anyio

LOAD_S = 4
SHIPPED_LINGER_S = weight_sync.LINGER_S  # Graphs in memory shorten it, once tests have begun.
BASES = {"default": CONFIGURED} | {name: Base(name, VersionKey(name, 1)) for name in "abc"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def real_pace(monkeypatch):
    monkeypatch.setattr(weight_sync, "LINGER_S", SHIPPED_LINGER_S)


class Simulation:
    """Each tick is a second, in which a replica samples one token."""

    def __init__(self, replicas):
        self.scheduler, self.caller, self.now, self.loads = Scheduler(), Caller(), 0, 0
        self.sync = WeightSync(self.scheduler)
        self.replicas = [Replica(self.scheduler, f"r{number}") for number in range(replicas)]
        self._loading = {}
        self.publish("default")

    def publish(self, policy):
        bases = {"default": CONFIGURED, policy: BASES[policy]}
        self.sync.announce(Catalog({}, frozenset(), bases, BASES[policy]))

    def submit(self, policy, **options):
        request = make_request(self.caller, policy, **options)
        request.base = BASES[policy]
        self.scheduler.submit(request)
        return request

    def tick(self):
        self.now += 1
        self.sync.plan(self.now)
        self.scheduler.assign()
        for one in self.replicas:
            state, acks = one.replica, {}
            assert all(sample.request.base == state.base for sample in state.samples.values())
            for id, load in state.commands.acknowledged.items():
                self._loading[one] = id, load.base, self.now + LOAD_S
                self.loads += 1
            worked, weights = bool(state.samples), state.weights
            one.step()
            id, base, done_at = self._loading.get(one, (None, None, None))
            if done_at == self.now:
                acks, weights = {id: Ack()}, Serving(base)
            info = SimpleNamespace(weights=weights, bridge_file=None)
            self.sync.note(state, SimpleNamespace(info=info, progress=worked, acks=acks), self.now)

    def finish(self):
        while self.scheduler.unfinished:
            self.tick()
            assert self.now < 1000

    def done(self, policy):
        return sum(request.version.policy == policy for request in self.caller.done)


@pytest.mark.parametrize(("replicas", "policies"), [(1, "ab"), (1, "abc"), (2, "abc"), (3, "ab")])
async def test_busy_bases_take_turns_and_seldom_load(replicas, policies):
    world, seconds = Simulation(replicas), 600
    for _ in range(seconds):
        for policy in policies:
            if sum(one.version.policy == policy for one in world.scheduler.requests) < 8:
                world.submit(policy, n=2)
        world.tick()
    assert world.loads * LOAD_S < 0.25 * seconds * replicas
    assert min(map(world.done, policies)) > 0.1 * len(world.caller.done)


async def test_a_step_with_a_reference_costs_one_more_load():
    world = Simulation(1)
    for policy in "abc":
        world.publish(policy)
        world.submit(policy)
        world.finish()
        for _ in range(5):  # scorings, one call after another
            world.submit("default")
            world.finish()
            world.tick()
    assert world.loads == 2 * 3


async def test_idle_replicas_join_a_backlog_and_go_back_later():
    world = Simulation(3)
    for _ in range(40):
        world.submit("a", n=4, length=5)
    world.finish()
    assert [one.replica.base for one in world.replicas] == [BASES["a"]] * 3
    for _ in range(60):
        world.tick()
    assert [one.replica.base for one in world.replicas] == [CONFIGURED] * 3


async def test_a_replica_is_awake_only_once_it_has_acknowledged_its_load():
    run = Simulation(1)
    state = run.replicas[0].replica

    def report(weights, acks):
        info = SimpleNamespace(weights=weights, bridge_file=None)
        run.sync.note(state, SimpleNamespace(info=info, progress=[], acks=acks), run.now)

    report(Asleep(CONFIGURED), {})
    run.sync.plan(run.now)
    [load_id] = state.commands.acknowledged
    report(Serving(CONFIGURED), {})
    assert not run.sync.settled()
    report(Serving(CONFIGURED), {load_id: Ack()})
    assert run.sync.settled()
