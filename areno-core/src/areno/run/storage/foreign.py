"""A run's folder may come from someone else, so its settings cannot start code by themselves."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from areno.base.errors import ArenoError
from areno.base.records import SETTINGS_FILE, SettingsHeader
from areno.base.secrets import map_texts, names_variable
from areno.base.status import read_status
from areno.plugins.usercode import is_registered_name
from areno.rewards.spec import RewardSpec
from areno.settings.groups import LITERAL_KEYS, flag
from areno.settings.stored import REWARD_KEYS

_CODE_KEY = re.compile(r"\w+_fn(_path)?")
# These name data. Text in any other setting may name code, unless it is a single word.
_DATA_KEY = re.compile(
    r"(\w+_)?(ckpt|dataset_path|key)|lora_\w+|mix|chat_template|save_path|served_model_name"
    r"|reward_label|speculate"
)
_LEAVE_THE_FOLDER = ("metrics_log_dir", "tracker", "allow_origin", "allow_host", "fetch_images")
_MOST_SECONDS_TO_START = 120


def seal_of(folder: Path) -> str:
    """Identifies the settings file as it is now. No copy, download or edit can keep this value."""
    file = (folder / SETTINGS_FILE).stat()
    return f"{file.st_ino}-{file.st_ctime_ns}"


def refuse_unasked(folder: Path, stored: Mapping[str, Any], keys: Collection[str]) -> None:
    """Raises if the `keys` that are to be taken from a run's `stored` settings would run code, read
    a variable or reach outside its folder, unless this user's own run wrote them in this place."""
    settings = sorted({*keys} - {*SettingsHeader.__annotations__, *LITERAL_KEYS})
    if (asking := [key for key in settings if _acts(key, stored[key])]) and not is_own(folder):
        raise ArenoError(
            f"{folder} was copied, edited or made by someone else, so only you can ask for its "
            f"{', '.join(map(flag, asking))}. Read the values in {folder / SETTINGS_FILE}, and "
            "give them again, as flags or in a recipe."
        )


def _acts(key: str, value: Any) -> bool:
    texts: list[str] = []
    map_texts(texts.append, value)
    if any(map(names_variable, texts)):
        return True
    if _CODE_KEY.fullmatch(key) or key in _LEAVE_THE_FOLDER:
        return bool(value)
    if key == "host":
        return value != "127.0.0.1"
    if key in REWARD_KEYS:
        specs = [*map(RewardSpec.parse, texts)]
        return any(
            not is_registered_name(spec.target) or (spec.argument and not spec.has_plain_argument)
            for spec in specs
        )
    return not (_DATA_KEY.fullmatch(key) or all(map(is_registered_name, filter(None, texts))))


def is_own(folder: Path) -> bool:
    file = (folder / SETTINGS_FILE).stat()
    if file.st_uid != os.getuid():
        return False
    if status := read_status(folder):
        return status.seal == seal_of(folder)
    # Format version 1 has no seal, but it named a TensorBoard file by the time of its start.
    with suppress(ValueError):
        start = max(int(path.suffix[1:]) for path in folder.glob("tensorboard/events.*"))
        return 0 <= start - file.st_ctime_ns < _MOST_SECONDS_TO_START * 10**9
    return False
