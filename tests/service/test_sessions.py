"""Sessions: exact ids across turns, trajectories, and their bounds."""

import asyncio
import threading

import openai
import pytest

import rollgraph
from deployments.config import load
from deployments.router.sessions.history import History
from deployments.router.sessions.nodes import Entry
from deployments.router.sessions.sessions import Sessions
from rollgraph import UnknownSession, UnknownVersion
from tests.support import episodes
from tests.support.graphs import eventually
from tests.support.models import EOS, TOLERANCE, assert_true_to, gap, ids, logprobs, sampled

HELLO = [{"role": "user", "content": "Hello"}]


def then(messages, said, reply="Go on"):
    return [*messages, {"role": "assistant", "content": said}, {"role": "user", "content": reply}]


def assert_true(trajectory, by_version):
    tokens, covered = trajectory.token_ids, []
    for span in trajectory.weight_versions:
        expected = logprobs(
            by_version[span.version], tokens[: span.start], tokens[span.start : span.end]
        )
        assert gap(trajectory.logprobs[span.start : span.end], expected) < TOLERANCE
        covered += range(span.start, span.end)
    assert covered == [i for i, sampled in enumerate(trajectory.mask) if sampled]


def test_an_openai_agents_turns_keep_their_ids_and_their_replica(graph, tiny, policy):
    # Letters one by one, which encoding their text again would join.
    letters = tiny.tokenizer.convert_tokens_to_ids(list("the"))
    bias = {str(token): 30 for token in letters} | {str(EOS): 27}
    api = openai.OpenAI(
        base_url=f"{graph.url}/v1", api_key="none", default_headers={"X-Session-ID": policy}
    )
    messages, history, sampled = HELLO, [], []
    for turn in (1, 2, 3, 4):
        graph.client.publish(tiny.adapter(turn % 2 + 1), policy=policy)
        extra = {"return_token_ids": True, "logprobs_mode": "raw", "min_tokens": 6}
        reply = api.chat.completions.create(
            model=policy,
            messages=messages,
            max_tokens=9,
            seed=turn,
            logit_bias=bias,
            extra_body=extra,
        )
        [choice] = reply.choices
        assert reply.prompt_token_ids[: len(history)] == history
        history, sampled = reply.prompt_token_ids + choice.token_ids, sampled + choice.token_ids
        text = tiny.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        assert tiny.tokenizer.decode(reply.prompt_token_ids) == text
        messages = then(messages, choice.message.content)
    assert reply.prompt_token_ids != tiny.tokenizer.encode(text)

    [trajectory] = graph.client.trajectory(policy)
    assert trajectory.token_ids == history
    assert [t for t, own in zip(history, trajectory.mask, strict=True) if own] == sampled
    assert [span.version for span in trajectory.weight_versions] == [1, 2, 3, 4]
    assert_true(trajectory, {turn: tiny.adapter(turn % 2 + 1) for turn in (1, 2, 3, 4)})
    batch = rollgraph.to_tensors([trajectory])
    assert (batch.mask[0].tolist(), batch.input_ids[0].tolist()) == (trajectory.mask, history)


def test_turns_go_back_to_the_replica_with_their_cache(graph, policy):
    names, prompts = [f"{policy}-{i}" for i in range(6)], [ids(20, i) for i in range(6)]
    for order in (range(6), [1, 0, 3, 2, 5, 4], [5, 1, 2, 0, 4, 3]):
        asked = [rollgraph.Prompt(prompts[i], session=names[i]) for i in order]
        for i, group in zip(order, graph.client.generate(asked, max_tokens=3), strict=True):
            prompts[i] += group.rollouts[0].token_ids + ids(2)
    homes = [
        {s.replica for s in graph.client.trajectory(name)[0].weight_versions} for name in names
    ]
    assert [len(home) for home in homes] == [1] * 6
    assert len(set.union(*homes)) == 2


def test_branches_and_edits_are_trajectories_of_their_own(client, tiny, policy):
    def say(messages, **options):
        return client.generate([messages], session=policy, max_tokens=4, seed=0, **options)[
            0
        ].rollouts

    first, _ = say(HELLO, n=2)
    say(then(HELLO, first.text, "Left"))
    say(then(HELLO, first.text, "Right"))
    say(then(HELLO, "Edited" + first.text))
    trajectories = client.trajectory(policy)
    assert [len(one.weight_versions) for one in trajectories] == [1, 2, 2, 1]
    for trajectory in trajectories:
        assert_true(trajectory, {0: tiny.base})
    assert "Edited" in client.detokenize(trajectories[-1].token_ids)
    client.close_session(policy)
    with pytest.raises(UnknownSession, match="was closed"):
        client.trajectory(policy)


@pytest.mark.parametrize("put_back", ["", "STOP"])
def test_a_reply_that_a_stop_string_ended_keeps_its_ids(graph, policy, put_back):
    [first] = graph.client.generate([HELLO], session=policy, choice=["one STOP"], stop="STOP")
    chat = then(HELLO, first.rollouts[0].text + put_back)
    [second] = graph.client.generate([chat], session=policy, max_tokens=1)
    assert "one STOP<|im_end|>\n" in graph.client.detokenize(second.prompt_token_ids)
    assert len(graph.client.trajectory(policy)) == 1


def test_a_continued_rollout_is_one_reply(client, tiny, policy):
    [cut] = client.generate([HELLO], session=policy, n=2, max_tokens=3, ignore_eos=True)
    cut.rollouts[0].finish_reason = "deadline"
    [whole] = client.continue_rollouts([cut], max_tokens=6)
    before, after = ([one.turn for one in group.rollouts] for group in (cut, whole))
    assert (after[0].parent, after[0].start, after[1]) == (before[0].id, before[0].end, before[1])
    client.generate([then(HELLO, whole.rollouts[0].text)], session=policy, max_tokens=1)
    trajectories = client.trajectory(policy)
    assert [sum(one.mask) for one in trajectories] == [3, 7]
    assert_true(trajectories[1], {0: tiny.base})


def test_a_new_policy_has_the_base_model_as_version_0(graph, tiny, policy):
    with graph.connect(policy=policy) as client:
        [group] = client.generate([HELLO], version=0, max_tokens=3, session=policy)
        assert_true_to(tiny.base, group)
        client.publish(tiny.adapter(1))
        client.generate([then(HELLO, group.rollouts[0].text)], max_tokens=3, session=policy)
        [trajectory] = client.trajectory(policy)
    assert_true(trajectory, {0: tiny.base, 1: tiny.adapter(1)})


def test_a_named_version_is_held_until_the_session_closes(graph, tiny, policy):
    def turn():
        return graph.client.generate(
            [ids(4)], session=policy, policy=policy, version=1, max_tokens=1
        )

    graph.client.publish(tiny.adapter(1), policy=policy)
    turn()
    for _ in range(4):
        graph.client.publish(tiny.adapter(2), policy=policy)
    turn()
    graph.client.close_session(policy)
    eventually(lambda: graph.client.versions(policy=policy)[0].number > 1)
    with pytest.raises(UnknownVersion):
        turn()


def test_an_episode_and_its_version_outlive_the_router_and_the_actor(graph, tiny, policy):
    client, chat, turns = graph.client, HELLO, []
    client.publish(tiny.adapter(1), policy=policy)
    client.generate([HELLO], session=f"{policy}-closed", max_tokens=1)
    client.close_session(f"{policy}-closed")
    for part in ("router", "weights", "router"):
        [group] = client.generate([chat], session=policy, policy=policy, version=1, max_tokens=4)
        chat = then(chat, group.rollouts[0].text)
        turns.append(group.rollouts[0].turn)
        before = client.trajectory(policy)
        graph.kill(part)
        assert client.trajectory(policy) == before
        # Only the present router's leases are left, as after a few minutes.
        graph.instance("weights")._store._leases.clear()
        router = graph.ready_process("router")
        asyncio.run_coroutine_threadsafe(router.instance._leases.sync(), router.loop).result()
        for _ in range(3):
            client.publish(tiny.adapter(2), policy=policy)
    [trajectory] = before
    assert trajectory.turns == turns
    assert_true(trajectory, {1: tiny.adapter(1)})
    with pytest.raises(UnknownSession, match="was closed"):
        client.trajectory(f"{policy}-closed")
    client.close_session(policy)
    eventually(lambda: client.versions(policy=policy)[0].number > 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_turn_that_the_router_dies_under_counts_once(graph, tiny, policy, is_stored, stream):
    async def die(deployment, method, args):
        if method == "store_sessions" and any(change.entry for change in args[0]):
            graph.intercept = None
            if is_stored:
                await graph.instance("weights").store_sessions(*args)
            threading.Thread(target=graph.kill, args=["router"]).start()
            await asyncio.Event().wait()

    [first] = graph.client.generate([HELLO], session=policy, max_tokens=3)
    graph.intercept = die
    api = openai.OpenAI(base_url=f"{graph.url}/sessions/{policy}/v1", api_key="none", max_retries=0)
    reply = api.chat.completions.create(
        model="default", messages=then(HELLO, first.rollouts[0].text), max_tokens=9, stream=stream
    )
    [choice] = list(reply)[-1].choices if stream else reply.choices
    [trajectory] = graph.client.trajectory(policy)
    assert graph.intercept is None
    assert [turn.id for turn in trajectory.turns] == [first.rollouts[0].turn.id, choice.turn["id"]]
    assert_true(trajectory, {0: tiny.base})


def test_a_full_disk_loses_a_session_only_with_the_router(graph, policy):
    database = graph.instance("weights")._sessions._database
    [first] = graph.client.generate([HELLO], session=policy, max_tokens=1)
    database.execute("PRAGMA query_only = ON")
    try:
        chat = then(HELLO, first.rollouts[0].text)
        sampled(graph.client.generate([chat], session=policy, max_tokens=1))
        assert len(graph.client.trajectory(policy)[0].turns) == 2
        graph.kill("router")
        with pytest.raises(UnknownSession, match="disk had failed"):
            graph.client.trajectory(policy)
    finally:
        database.execute("PRAGMA query_only = OFF")


def test_sessions_are_bounded_in_number_size_and_age(tmp_path):
    config = load({"model": "m", "max_sessions": 3, "max_session_tokens": 20, "session_ttl_s": 10})
    sessions = Sessions(config, lambda change: None, lambda session: None)
    model = episodes.Model(tmp_path, "qwen3")

    def turn(name, now, size=1):
        episode = episodes.Episode(model)
        episode.turn([5] * size, [7])
        entry = Entry(nodes=list(episode.history.nodes.values()))
        sessions.record(sessions.use(name, now, False, History()), now, entry)

    def assert_lost(name, why):
        with pytest.raises(UnknownSession, match=why):
            sessions.trajectories(name)

    for name in "abacd":
        turn(name, 0)
    assert_lost("b", "max_sessions")
    turn("d", 5, size=13)
    assert_lost("a", "max_session_tokens")
    sessions.trim(11)
    assert_lost("c", "expired")
    turn("c", 12)
    assert_lost("c", "expired")
    assert len(sessions.trajectories("d")) == 2
