"""The settings of `areno init`."""

from pathlib import Path
from typing import ClassVar

from areno.plugin import Columns, Count, InputSettings, PathOrName, Repeated

# These have no flag here. They would only be copied, so the user can add them to the recipe.
NOT_FOR_INIT = (
    *("chat_template", "add_tool_markup", "disable_thinking", "device", "dtype", "quantize"),
    *("model_impl", "attn_backend", "max_context_len", "seed"),
)


class InitConfig(InputSettings):
    keys_without_flags: ClassVar = NOT_FOR_INIT

    algo: str | None = None
    """The algorithm. Default: the one that the rows suit."""
    mix: Repeated = ()
    """[WEIGHT*]PATH: another dataset. Repeatable."""
    lora_rank: Count | None = None
    """Train LoRA adapters of this rank. Default: only if the weights do not fit, at rank 16."""
    eval_dataset_path: PathOrName | None = None
    """Held-out rows. Default: a tenth of the dataset."""
    response_key: Columns = None
    """The column with the response. Several, separated by commas, become a JSON object."""
    output: Path = Path("recipe.toml")
    """The recipe to write. Any reward goes beside it."""
