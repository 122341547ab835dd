"""What rank 0 spends on each generated token, over replicas with a stub for a model.

Each replica gets 32 prompts of 64 tokens, with 8 samples of 256 tokens. It needs PYTHONPATH=tests.
"""

from statistics import median

from areno.engine.rollouts import full_collections_deferred
from helpers.stub_replicas import Cluster

PROMPTS, SAMPLES, TOKENS = 32, 8, 256


def measure(replicas: int, generates: bool) -> tuple[float, ...]:
    cluster = Cluster(replicas - generates, generates)
    with full_collections_deferred():
        tokens = TOKENS * len(cluster.roll_out(PROMPTS * replicas, SAMPLES, TOKENS))
    return 1e6 * cluster.seconds / tokens, cluster.sent / tokens, cluster.received / tokens


if __name__ == "__main__":
    for generates, role in ((True, "holds a replica"), (False, "only routes")):
        for replicas in (1, 8):
            runs = zip(*(measure(replicas, generates) for _ in range(5)), strict=True)
            line = "{:.2f} µs, {:.2f} bytes sent and {:.2f} received".format(*map(median, runs))
            print(f"{replicas} replicas, where rank 0 {role}: {line}")
