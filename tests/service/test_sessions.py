"""Sessions: exact ids across turns, trajectories, and their bounds."""

import openai
import pytest

import rollgraph
from deployments.config import load
from deployments.router.sessions.sessions import Sessions
from deployments.vocabulary import Vocabulary
from rollgraph import Rollout, UnknownSession, UnknownVersion
from tests.support import sentencepiece
from tests.support.graphs import eventually
from tests.support.models import EOS, TOLERANCE, gap, ids, logprobs, sampled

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


def test_a_stop_string_that_the_history_lacks_is_not_smuggled_in(graph, tiny, policy):
    options = {"session": policy, "choice": ["one STOP"], "stop": "STOP", "logprobs_mode": "raw"}
    said = graph.client.generate([HELLO], **options)[0].rollouts[0].text
    for content, count in ((said, 2), (said + "STOP", 2)):
        [group] = graph.client.generate(
            [then(HELLO, content)], session=policy, max_tokens=1, logprobs_mode="raw"
        )
        assert ("STOP" in tiny.tokenizer.decode(group.prompt_token_ids)) == ("STOP" in content)
        assert len(graph.client.trajectory(policy)) == count


def test_a_continued_rollout_is_one_turn(graph, tiny, policy):
    [group] = graph.client.generate([ids(5)], session=policy, n=2, max_tokens=3)
    group.rollouts[0].finish_reason = "deadline"
    graph.client.continue_rollouts([group], max_tokens=6)
    assert sorted(sum(one.mask) for one in graph.client.trajectory(policy)) == [3, 6]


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


def test_a_session_lost_with_the_router_says_so(graph, policy):
    graph.client.generate([HELLO], session=policy, max_tokens=1)
    eventually(graph.is_idle)
    graph.kill("router")
    sampled(graph.client.generate([then(HELLO, "Hi")], session=policy, max_tokens=1))
    with pytest.raises(UnknownSession, match="lost: the router restarted"):
        graph.client.trajectory(policy)
    graph.wait_for_replicas(2)


def test_sessions_are_bounded_in_number_size_and_age():
    config = load({"model": "m", "max_sessions": 3, "max_session_tokens": 20, "session_ttl_s": 10})
    vocabulary = Vocabulary(sentencepiece.backend("llama"))
    sessions = Sessions(config, lambda *_: None)

    def turn(name, now, size=1):
        rollouts = [Rollout(token_ids=[1], logprobs=[0.0])]
        sessions.record(
            sessions.use(name, now),
            now,
            lambda history: history.record(
                ids(size), "", rollouts, ("p", "raw"), [], vocabulary, False
            ),
        )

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
