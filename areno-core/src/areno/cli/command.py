"""A command with many settings lists them in groups, and knows other tools' names for them."""

from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatch

import click

from areno.settings.groups import flag
from areno.settings.other_names import answer_for

_OWN = "The algorithm's own"
# A setting goes in the first group that has a pattern for it. The rest are an algorithm's own.
GROUPS = {
    "Start here": (
        "algo ckpt model_path dataset_path save_path output lr batch_size epochs max_steps "
        "lora_rank seed resume dry_run help json"
    ),
    _OWN: "",
    "Data": (
        "mix max_rows shuffle dataset_loader_fn [!a]*_key answer_key max_context_len "
        "max_prompt_tokens"
    ),
    "Held-out rows": "eval_* early_stopping_* rollback_*",
    "Rewards": "reward* *_reward pass_threshold keep_best",
    "Sampling": "n_samples max_new_tokens temperature top_[kp] greedy",
    "Model and chat": (
        "model_* *chat_template system_prompt add_* disable_thinking tool_parser unfreeze_* "
        "router_*"
    ),
    "LoRA": "lora_* quantize",
    "Optimizer": ("lr_* min_lr adam_beta? weight_decay grad_clip_norm gradient_accumulation_steps"),
    "Memory and speed": (
        "device dtype adam_8bit optimizer_* mini_bs micro_* activation_* attn_* max_cache_* "
        "max_running_* max_row_tokens kv_* eager_*"
    ),
    "Several ranks": "world_size ??_size fsdp rollout_devices max_staleness worker_* plan_*",
    "Agents": "sample_source source_params agent_* max_turns max_episodes",
    "Server": (
        "host port api_key allow_* served_* fetch_* default_* max_queue drain_* max_buffer "
        "max_sessions session_*"
    ),
    "Saving and logging": "save_* keep_* metrics_* tracker",
}


def group_of(key: str) -> str:
    found = (name for name, own in GROUPS.items() if any(fnmatch(key, p) for p in own.split()))
    return next(found, _OWN)


class SettingsCommand(click.Command):
    def applicable(self, args: list[str]) -> Collection[str] | None:
        """Returns the keys that apply to the command line `args`, or None if all may."""
        return None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        written = ctx.meta["args"] = [*args]
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            # verl's settings are written KEY=VALUE, and arrive as arguments that are not expected.
            unexpected = (word for word in written if "=" in word and word in error.message)
            name = (
                getattr(error, "option_name", None)
                if isinstance(error, click.NoSuchOption)
                else next(unexpected, "")
            )
            keys = self.applicable(written) or [str(each.name) for each in self.params]
            if name and (answer := answer_for(name, keys, flag)):
                raise click.UsageError(error.message + answer, ctx) from None
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        keys, groups = self.applicable(ctx.meta.get("args", [])), defaultdict(list)
        for each in self.get_params(ctx):
            key = "help" if "--help" in each.opts else str(each.name).removeprefix("as_")
            is_shown = isinstance(each, click.Option) and (keys is None or key in (*keys, "help"))
            if is_shown and (record := each.get_help_record(ctx)):
                groups[group_of(key)].append(record)
        for name in filter(groups.get, GROUPS):
            with formatter.section(name):
                formatter.write_dl(groups[name])


def examples(*lines: str) -> str:
    """Returns an epilog that click leaves unwrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)
