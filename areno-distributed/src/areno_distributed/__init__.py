"""Several ranks for AReno: tensor, data and context parallelism."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4


@hookimpl
def areno_parallelism() -> Loaders:
    return {
        "workers": lazy("areno_distributed.worker_group:DistributedWorkerGroup"),
        "worker_loop": lazy("areno_distributed.worker_loop:run_launched_worker"),
        "router": lazy("areno_distributed.generation:open_router"),
        "relay": lazy("areno_distributed.generation:relay_weights"),
        "logprobs": lazy("areno_distributed.logprobs:logprobs_across_ranks"),
        "zero": lazy("areno_distributed.zero:DistributedZero1"),
        "fsdp": lazy("areno_distributed.fsdp:FullySharded"),
        "context": lazy("areno_distributed.context:own_share"),
    }
