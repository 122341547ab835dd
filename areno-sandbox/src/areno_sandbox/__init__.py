"""Runs a model's Python in a sandbox, as a reward and as an agent's tool."""

from areno.plugin import Loaders, hookimpl, lazy

ARENO_API_VERSION = 4


@hookimpl
def areno_rewards() -> Loaders:
    return {"code": lazy("areno_sandbox.reward:CodeReward")}


@hookimpl
def areno_layouts() -> Loaders:
    return {
        "mbpp": lazy("areno_sandbox.layouts:Mbpp"),
        "humaneval": lazy("areno_sandbox.layouts:HumanEval"),
    }
