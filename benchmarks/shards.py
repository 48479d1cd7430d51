"""The memory of each shard of an MLX replica, and its logprobs: python -m benchmarks.shards"""

import time

import psutil

import rollgraph
from benchmarks import contest
from benchmarks.server import serve_run
from benchmarks.workload import adapted_model

PROMPT, TOKENS = list(range(1000, 1008)), 8


def main() -> None:
    results = []
    for shards in (1, 2):
        pools = [{"backend": "mlx", "shards": shards}]
        with (
            contest.private(),
            serve_run(dtype="float32", pools=pools) as server,
            rollgraph.connect(server.url) as client,
        ):
            client.publish(adapted_model())
            client.generate([PROMPT[:1]], max_tokens=1)
            began = time.perf_counter()
            [group] = client.generate([PROMPT], max_tokens=TOKENS, seed=0, ignore_eos=True)
            seconds, [replica] = time.perf_counter() - began, client.status()["replicas"]
            members = [psutil.Process(one["pid"]) for one in (replica, *replica["shards"])]
            sizes = [member.memory_full_info().uss // 10**6 for member in members]
            print(f"{shards} shards: {sizes} MB of their own, and {seconds:.1f} s", flush=True)
            results.append(group.rollouts[0])
    whole, split = results
    assert whole.token_ids == split.token_ids
    print(
        "largest gap:", max(abs(a - b) for a, b in zip(whole.logprobs, split.logprobs, strict=True))
    )


if __name__ == "__main__":
    main()
