"""Rollouts, publishes and rollbacks while parts are killed: python -m benchmarks.soak"""

import argparse
import concurrent.futures
import copy
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import rollgraph
from benchmarks.server import Server, serve_run
from benchmarks.tiny import save_tiny, set_weights
from deployments.router.leases import RENEW_S
from rollgraph import Group

N, KEEP = 5, 4
ROLLBACK_EVERY = 5
FULL = "full"  # the policy with full weights. The default one has adapters.
RECORDED_BYTES = 200_000  # A few steps fill it.
VICTIMS = ("replica", "router", "replica", "weights")


def length(prompt: list[int]) -> int:
    return 4 * prompt[1]


class Weights:
    """Makes any step's weights again, for either policy."""

    def __init__(self, folder: Path) -> None:
        self._adapted = save_tiny(folder)
        self._first: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        self.full_bytes = sum(parameter.nbytes for parameter in self._first.parameters())

    def at(self, policy: str, step: int) -> Any:
        step = source_of(step)
        if policy != FULL:
            return set_weights(self._adapted, step)
        model, seeded = copy.deepcopy(self._first), torch.Generator().manual_seed(step)
        for parameter in model.parameters():  # few enough changes to travel as patches
            parameter.data[torch.rand(parameter.shape, generator=seeded) < 0.02] *= -1
        return model


def source_of(step: int) -> int:
    """The step whose weights it has: its own, unless it is a rollback."""
    return step if step % ROLLBACK_EVERY else step - 2


def levels(server: Server, client: rollgraph.Client) -> dict[str, float]:
    """Measured once the graph is whole and idle."""
    while not is_whole(status := client.status()) or status["queued"]:
        time.sleep(0.5)
    time.sleep(RENEW_S + 1)  # what is let go is dropped at the router's next word
    client.rollouts(limit=0)  # This stores those that wait, so no file comes or goes below.
    status = client.status()
    files = (path.stat() for path in (server.home / ".rollgraph").rglob("*") if path.is_file())
    sizes = {file.st_ino: file.st_size for file in files}  # Versions share files.
    folder = Path(status["weights"]["folder"])
    recorded = sum(path.stat().st_size for path in folder.glob(".rollouts/*.parquet"))
    return {
        "memory, GB": round(server.memory_gb(), 2),
        "disk, MB": round(sum(sizes.values()) / 1e6, 2),
        "of that, recorded rollouts": round(recorded / 1e6, 2),
        "of that, the history": round((folder / "history.sqlite").stat().st_size / 1e6, 2),
        "versions in the object store": len(status["weights"]["objects"]),
        "leases": status["weights"]["leases"],
    }


def is_whole(status: dict[str, Any]) -> bool:
    return bool(status["weights"]) and [r["state"] for r in status["replicas"]] == ["ready"] * 2


def kill(client: rollgraph.Client, part: str, finished: concurrent.futures.Future[Group]) -> None:
    """Kill `part` while it has work, if the step lasts long enough to be caught."""
    while True:
        status = client.status()
        busy = [replica for replica in status["replicas"] if replica["running"]]
        if status["weights"] and (busy or finished.done()):
            victim = (
                random.choice(busy or status["replicas"]) if part == "replica" else status[part]
            )
            return os.kill(victim["pid"], signal.SIGKILL)


def run(
    client: rollgraph.Client, weights: Weights, steps: range, args: argparse.Namespace
) -> dict[int, list[Group]]:
    """Each step publishes and then samples, so every version gets rollouts."""
    every, results = args.publishes // max(1, args.kills), {}
    for step in steps:
        for policy in ("default", FULL):
            if source_of(step) == step:
                version = client.publish(weights.at(policy, step), policy=policy)
            else:
                version = client.rollback(source_of(step), policy=policy)
            assert version == step, f"step {step} made version {version}"
        prompts = [[step, i + 1] for i in range(args.rollouts // args.publishes // N)]
        futures = [
            client.submit(p, n=N, max_tokens=length(p), ignore_eos=True, policy=policy)
            for p, policy in zip(prompts, itertools.cycle(("default", FULL)))
        ]
        if args.kills and step % every == every // 2:
            futures[0].result()  # the shortest: the others are now part of the way
            kill(client, part := VICTIMS[step // every % len(VICTIMS)], futures[-1])
            print(f"step {step}: killed {part}", flush=True)
        results[step] = [future.result() for future in futures]
        assert [group.prompt_token_ids for group in results[step]] == prompts
    return results


@torch.no_grad()
def check(weights: Weights, results: dict[int, list[Group]]) -> tuple[int, int, float]:
    """The count of whole rollouts, of those that moved, and the largest logprob gap."""
    count = moved = 0
    gaps = []
    for version, groups in results.items():
        models = {policy: weights.at(policy, version).float() for policy in ("default", FULL)}
        for place, group in enumerate(groups):
            model = models[group.policy]
            size = length(group.prompt_token_ids)
            assert len({tuple(r.token_ids) for r in group.rollouts}) == N, "a rollout is doubled"
            for rollout in group.rollouts:
                assert (rollout.finish_reason, len(rollout.token_ids)) == ("length", size), rollout
                assert {span.version for span in rollout.weight_versions} == {version}
                count, moved = count + 1, moved + (len(rollout.weight_versions) > 1)
                is_first = place < len(models) and rollout is group.rollouts[0]
                if is_first or len(rollout.weight_versions) > 1:
                    tokens = torch.tensor([group.prompt_token_ids + rollout.token_ids])
                    table = model(tokens).logits[0, -size - 1 : -1].log_softmax(-1)
                    expected = table[range(size), rollout.token_ids]
                    gaps.append(float((expected - torch.tensor(rollout.logprobs)).abs().max()))
    return count, moved, max(gaps)


def check_record(client: rollgraph.Client, version: int, groups: list[Group]) -> None:
    """Nothing is killed in the last step, so the record has all of that, as far as it fits."""
    said = {tuple(rollout.token_ids) for group in groups for rollout in group.rollouts}
    found = client.rollouts(version) + client.rollouts(version, policy=FULL)
    recorded = {tuple(rollout.token_ids) for rollout in found}
    assert recorded and recorded <= said, "the last step's rollouts were not recorded"
    history = client.history()
    counted = sum(stats.rollouts for stats in history.versions if stats.version == version)
    assert counted == N * len(groups), f"the history has {counted} rollouts of the last step"
    print(f"events: {dict(Counter(event.kind for event in history.events))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000)
    parser.add_argument("--publishes", type=int, default=200)
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    if args.rollouts % (args.publishes * N) or args.publishes < max(2 * args.kills, 2 * KEEP):
        parser.error(
            f"rollouts must be a multiple of {N} x publishes, and kills at most half those"
        )
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        weights = Weights(Path(folder))
        pools = [{"backend": "torch", "replicas": 2, "num_gpus": 0}]
        config = {"keep_versions": KEEP, "record_rollouts": {"max_bytes": RECORDED_BYTES}}
        with (
            serve_run(model=folder, dtype="float32", pools=pools, **config) as server,
            rollgraph.connect(server.url) as client,
        ):
            began, warm = time.monotonic(), max(KEEP, args.publishes // 10)
            results = run(client, weights, range(1, warm + 1), args)
            early = levels(server, client)
            results |= run(client, weights, range(warm + 1, args.publishes + 1), args)
            minutes, late = (time.monotonic() - began) / 60, levels(server, client)
            check_record(client, args.publishes, results[args.publishes])
    count, moved, gap = check(weights, results)
    print(f"{count} whole rollouts in {minutes:.1f} min, {moved} of them continued elsewhere")
    print(f"largest logprob gap over all {len(results)} versions: {gap:.1e}")
    for name in early:
        print(f"{name}: {early[name]} after {warm} publishes, {late[name]} at the end")
    # A killed router's leases hold their versions for some minutes more.
    held = late["leases"]
    sawtooth_mb = 2 * weights.full_bytes / 1e6  # Patches pile up until the next whole copy.
    level = (
        late["memory, GB"] < early["memory, GB"] * 1.15
        and late["disk, MB"] <= early["disk, MB"] * (1.05 + held / KEEP) + sawtooth_mb
        and late["of that, recorded rollouts"] <= RECORDED_BYTES / 1e6
        and late["versions in the object store"] <= 1 + held
    )
    sys.exit(0 if count == args.rollouts and gap < 1e-3 and level else "the soak failed")


if __name__ == "__main__":
    main()
