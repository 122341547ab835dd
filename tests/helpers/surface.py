"""This module lists what is public, and finds what a change would break."""

import dataclasses
import importlib
import inspect
import re
from functools import cached_property
from pathlib import Path

from areno.plugins.registry import installed
from areno.run.train import RunResult
from areno.trainer.trainer import Trainer
from areno_serve.agents.types import AgentContext
from helpers import surface_of_runs

SNAPSHOT = Path(__file__).parents[1] / "public_surface.txt"
MODULES = (
    *("areno", "areno.api", "areno.api.agentic", "areno.api.rewards", "areno.api.roles"),
    *(
        f"areno.api.{name}"
        for name in ("algorithms", "config", "data", "loss_fns", "models", "trainer")
    ),
    *("areno.models.base", "areno.models.registry", "areno.plugin", "areno.testing"),
    "areno_algos.policy",
)
PROTOCOLS = ("__call__", "__len__", "__enter__", "__aenter__")
# Of these classes, only these members are public. "()" is the constructor.
PARTLY_PUBLIC = {
    "Algorithm": "() config state config_type step check encode check_length adapt_loss roles "
    "prepare evaluate",
    "Attention": "() rotary head_dim qkv out q_norm k_norm forward",
    "Block": "() mixer mlp mixer_norm mlp_norm forward",
    "Cache": "write",
    "Chat": "tokenizer encode decode encode_prompt",
    "Decoder": "() config layers vision embed look_up layer_inputs split",
    "Embedding": "() weight split forward",
    "DeltaMixer": "() sizes key_dim value_dim mix split",
    "Example": "row sequences prompt_tokens index place",
    "Experts": "() forward",
    "Mixer": "cached_shapes window can_replay shares_tokens can_split split forward",
    "RMSNorm": "() forward share_among",
    "Rotary": "() __call__",
    "SparseMLP": "()",
    "Forest": "tokens positions image_places is_generating upload",
    "Group": "size rank cut fan_in fan_out",
    "Linear": "() weight out_sizes tp split_inputs split_outputs matrix forward",
    "Loss": "bind __call__ evaluate divisor skip_zero_advantages needs_entropy needs_ref",
    "LossBatch": "logprobs rollout_logprobs advantages sequence_ids lengths ref_logprobs "
    "entropy proximal_logprobs sequence_sums sequence_mean with_rollout_logprobs "
    "values old_values returns top_logprobs",
    "PolicyAlgorithm": "() loss_name update",
    "PolicyConfig": "loss_settings",
    "Router": "() weight scores choose weigh",
    "RewardConfig": "refuse_given sampling_params",
    "RolloutConfig": "refuse_given sampling_params",
    "RolloutSession": "base_url api_key max_running_prompts get_base_url finish_requests "
    "train_batch __aenter__",
    "RunConfig": "refuse_given",
    "Sample": "example group response reward rewards row prompt turn_lengths token_rewards "
    "to_train",
    "SamplingParams": "() is_greedy truncates",
    "ArenoConfig": "()",
    "Step": "examples number trainer metrics samples more_examples sample score train "
    "train_role train_critic score_top",
    "TrainSequence": "() from_rollout response_indices trained_indices",
    "Vision": "() fill_in",
    "CausalConvolution": "() forward",
    "LinearAttention": "() mix can_split split",
}


# Core calls these classes' methods, and plugins override them: an override takes no new parameter.
SUBCLASSED = {
    *("Algorithm", "Attention", "Block", "Decoder", "DeltaMixer", "Embedding", "Experts"),
    *(
        "GatedMLP",
        "ImageReader",
        "Linear",
        "Mixer",
        "ModelAdapter",
        "PolicyAlgorithm",
        "RMSNorm",
        "Rotary",
        "Router",
    ),
    *("Splittable", "TaggedParser", "ToolParser", "Tracker"),
}
FIXED = " fixed"


def parameters(function):
    """A default is shown if it is a plain value. A "/" follows a name that is no keyword."""
    shown, signature = [], inspect.signature(function)
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in "".join(shown):
            shown.append("*")
        name = {each.VAR_POSITIONAL: "*args", each.VAR_KEYWORD: "**kwargs"}.get(
            each.kind, each.name
        )
        is_plain = isinstance(each.default, int | float | str | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=..."
        if each.name != "self" and not each.name.startswith("_"):
            mark = "/" * (each.kind is each.POSITIONAL_ONLY)
            shown.append(name + mark + default.replace(", ", ","))
    return f"({', '.join(shown)})"


def members(kind):
    if kind.__name__ in PARTLY_PUBLIC:
        return PARTLY_PUBLIC[kind.__name__].split()
    ours = [base for base in kind.__mro__ if base.__module__.startswith("areno")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    names -= set(getattr(kind, "model_fields", getattr(kind, "__dataclass_fields__", ())))
    own = sorted(name for name in names if not name.startswith(("_", "model_c", "model_post")))
    own += [name for name in PROTOCOLS if name in names]
    own += ["model_context_len"] * hasattr(kind, "model_context_len")
    has_own = dataclasses.is_dataclass(kind) or any("__init__" in vars(base) for base in ours)
    return ["()"] * (has_own or hasattr(kind, "model_fields")) + own


def described(path, thing):
    if not (inspect.isclass(thing) and thing.__module__.startswith("areno")):
        function = getattr(thing, "terms", getattr(thing, "reference", thing))  # a loss, or an op
        yield path + (parameters(function) if inspect.isfunction(function) else "")
        return
    names = members(thing)
    yield path + (parameters(thing) if "()" in names else "")
    if abstract := getattr(thing, "__abstractmethods__", None):
        yield f"{path} subclasses define {' '.join(sorted(abstract))}"
    for name in (name for name in names if name != "()"):
        member = getattr(thing, name, None)
        sources = (inspect.getsource(b) for b in thing.__mro__ if b.__module__.startswith("areno"))
        if inspect.isroutine(member) and not isinstance(member, cached_property):
            mark = " async" * inspect.iscoroutinefunction(member)
            mark += FIXED * (thing.__name__ in SUBCLASSED)
            yield f"{path}.{name}{mark}{parameters(member)}"
        elif any(re.search(rf"(self\.|def |^    ){name}\b", text, re.M) for text in sources):
            yield f"{path}.{name}"


def python_names():
    homes = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            home = homes.setdefault(id(thing), path) if callable(thing) else path
            yield from described(path, thing) if home == path else [f"{path} is {home}"]
    yield from described("areno.train result", RunResult)
    yield from (line for line in described("step.trainer", Trainer) if "trainer." in line)
    yield from described("run_agent ctx", AgentContext)


def current():
    installed.cache_clear()
    for plugin in installed().plugins:
        is_ours = (SNAPSHOT.parents[1] / plugin.distribution).is_dir()
        assert is_ours, f"Uninstall {plugin.distribution}: its names would count as AReno's."
    return {*python_names(), *surface_of_runs.everything()}


def broken(promised, offered):
    """The promised lines that nothing offered keeps. A function may gain optional parameters."""
    now = {line.partition("(")[0]: line for line in offered}
    return sorted(line for line in promised if not accepts(now.get(line.partition("(")[0]), line))


def accepts(new, old):
    if new is None or "(" not in old or "(" not in new or f"{FIXED}(" in old:
        return new == old
    (ordered, defaults), (was_ordered, had) = split(new), split(old)
    is_kept = all(name in defaults and had[name] in ("", defaults[name]) for name in had)
    is_optional = all(defaults[name] or "*" in name for name in defaults.keys() - had.keys())
    return ordered[: len(was_ordered)] == was_ordered and is_kept and is_optional


def split(line):
    """The names that may be given by position, and every name's default or ""."""
    pairs = [each.partition("=")[::2] for each in line.partition("(")[2][:-1].split(", ") if each]
    ordered = []
    for name, _ in pairs:
        ordered += [name] * (name not in ("*", "**kwargs"))
        if "*" in name:
            break
    return ordered, {name: default for name, default in pairs if name != "*"}
