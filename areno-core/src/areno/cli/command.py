"""A command whose flags are the fields of a settings class.

pydantic is imported only when a command's flags are needed, so that `areno --help` is quick.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatch
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import click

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
    def __init__(
        self,
        name: str,
        function: str | Callable[..., Any],
        settings: str | type | None = None,
        *,
        examples: Sequence[str] = (),
        params: Sequence[click.Parameter] = (),
        standalone: bool = False,
        trains: bool = False,
        **click_options: Any,
    ) -> None:
        """Declares a command that calls `function` with its checked `settings`, and with any
        `params` of its own as keywords. Both may be named as "module:name", to be imported late.

        `settings` extends `ModelSettings`, and may list `keys_without_flags`. With `standalone`,
        it is any pydantic model: no `ARENO_*` variable is read, and a bad value is a usage error.

        A command that `trains` has the flags of `areno run` too. Its settings depend on the
        algorithm, so `function` gets the given flags as keywords, unchecked.
        """
        if examples:  # click leaves a paragraph unwrapped after a backspace
            click_options["epilog"] = "\n  ".join(["\b\nExamples:", *examples])
        super().__init__(name, callback=self._call, **click_options)
        del self.params  # the property below builds them on first use
        self._function, self._settings, self._own = function, settings, params
        self._standalone, self._trains = standalone, trains

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        return [*self.flags().values(), *self._own]

    def flags(self) -> dict[str, click.Option]:
        """Returns each setting's flag, by its key. A subclass may adjust them."""
        from areno.cli.flags import options_of

        return options_of(_resolved(self._settings), self._standalone, self._trains)

    def _call(self, **values: Any) -> None:
        from areno.cli.flags import given, read_settings

        own = {str(each.name): values.pop(str(each.name)) for each in self._own}
        if self._trains:
            _resolved(self._function)(**own, **given(values))
        else:
            config = read_settings(_resolved(self._settings), given(values), self._standalone)
            _resolved(self._function)(config, **own)

    def _applicable(self, args: list[str]) -> Collection[str]:
        """Returns the keys of the flags, less those of algorithms that `args` do not name."""
        from areno.cli.flags import keys_of_other_algorithms

        others = keys_of_other_algorithms(args) if self._trains else ()
        return [str(each.name) for each in self.params if each.name not in others]

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *ctx.meta.get("own options", ())]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        from areno.cli.flags import options_of_own_algorithm
        from areno.settings.groups import flag
        from areno.settings.other_names import answer_for

        written = ctx.meta["args"] = [*args]
        if self._trains:
            known = [name for each in self.params for name in (*each.opts, *each.secondary_opts)]
            ctx.meta["own options"] = options_of_own_algorithm(args, known)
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
            if name and (answer := answer_for(name, self._applicable(written), flag)):
                raise click.UsageError(error.message + answer, ctx) from None
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        keys, groups = self._applicable(ctx.meta.get("args", [])), defaultdict(list)
        keys = [*keys, *(each.name for each in ctx.meta.get("own options", ()))]
        for each in self.get_params(ctx):
            key = "help" if "--help" in each.opts else str(each.name).removeprefix("as_")
            is_shown = isinstance(each, click.Option) and (each.name in keys or key == "help")
            if is_shown and (record := each.get_help_record(ctx)):
                groups[group_of(key)].append(record)
        for name in filter(groups.get, GROUPS):
            with formatter.section(name):
                formatter.write_dl(groups[name])


def _resolved(target: Any) -> Any:
    return resolve_name(target) if isinstance(target, str) else target
