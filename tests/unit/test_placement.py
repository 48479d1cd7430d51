"""Where and in what order the router starts work, and how it moves stragglers."""

import random

from benchmarks import simulation
from deployments.router.scheduling.scheduler import Scheduler
from tests.support.models import ids
from tests.support.scheduling import Caller, Replica, make_request


def fleet(count, capacity):
    scheduler = Scheduler()
    return scheduler, [Replica(scheduler, str(i), capacity=capacity) for i in range(count)]


def place(scheduler, prompt, **options):
    scheduler.submit(request := make_request(Caller(), prompt=prompt, **options))
    scheduler.assign()
    return request


def drain(scheduler, replicas):
    while scheduler.requests:
        scheduler.assign()
        for simulated in replicas:
            simulated.step()


def test_a_popular_prefix_spreads_and_each_conversation_returns_to_its_cache():
    scheduler, replicas = fleet(4, capacity=64)
    requests = [place(scheduler, ids(200) + ids(40, agent + 1)) for agent in range(32)]
    assert all(6 <= len(simulated.replica.samples) <= 10 for simulated in replicas)
    drain(scheduler, replicas)
    for request in random.Random(0).sample(requests, len(requests)):
        [sample] = request.samples
        turn = place(scheduler, request.spec.prompt + sample.rollout.token_ids + ids(30, 99))
        assert turn.samples[0].connection_id == sample.connection_id


def test_a_cache_of_another_version_or_salt_attracts_nothing():
    for other, same_place in [({}, True), ({"policy": "b"}, False), ({"cache_salt": "x"}, False)]:
        scheduler, _ = fleet(2, capacity=8)
        first, second = place(scheduler, ids(64)), place(scheduler, ids(64), **other)
        assert (first.samples[0].connection_id == second.samples[0].connection_id) == same_place


def test_a_group_that_is_split_between_idle_replicas_stays_split():
    scheduler, replicas = fleet(2, capacity=16)
    place(scheduler, ids(64), n=4)
    assert [len(simulated.replica.samples) for simulated in replicas] == [2, 2]


def starts(scheduler, replicas, lengths, n):
    """The prompts of one call, in the order in which their last samples are placed."""
    caller, order = Caller(), {}
    requests = [
        make_request(caller, prompt=[length], n=n, length=300, ends=True) for length in lengths
    ]
    for request in requests:
        scheduler.submit(request)
    while scheduler.requests:
        scheduler.assign()
        order |= {request.spec.prompt[0]: None for request in requests if not request.waiting}
        for simulated in replicas:
            simulated.step()
    return list(order)


def test_prompts_that_ran_long_start_first_the_next_time():
    scheduler, replicas = fleet(1, capacity=2)
    assert starts(scheduler, replicas, [3, 40, 9, 20], n=2) == [3, 40, 9, 20]
    assert starts(scheduler, replicas, [3, 40, 9, 20, 5], n=2) == [5, 40, 20, 9, 3]  # 5 is unknown


def test_length_probes_show_which_new_prompts_run_long():
    scheduler, replicas = fleet(1, capacity=8)
    order = starts(scheduler, replicas, [30, 4, 5, 6, 7, 90], n=8)
    assert order == [30, 90, 7, 6, 5, 4]


def test_in_simulation_the_router_beats_the_usual_rules():
    result = simulation.simulate(8, seed=0)
    ours = result["rollgraph, prompts seen once"], result["rollgraph, new prompts"]
    assert 1 < ours[0] < ours[1] < 0.85 * result["Least-loaded"] < 0.85 * result["Round-robin"]
    assert 0 < result["Moves per rollout"] < 0.5
