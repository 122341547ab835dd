"""Checks that the checkpoints which a run will keep fit on its disk."""

import math
import shutil

from areno.base.errors import ArenoError
from areno.run.storage.folder import RunFolder
from areno.settings.run import RunConfig


def check_room(config: RunConfig, folder: RunFolder, each_bytes: int, steps_left: float) -> None:
    count = _most_new_at_once(
        config, steps_left, stored=min(config.keep_checkpoints, len(folder.checkpoints.steps()))
    )
    if count * each_bytes > (free := shutil.disk_usage(folder.path).free):
        others = f", and the run will hold {count} of them at once" if count > 1 else ""
        fewer = ", keep fewer with --keep-checkpoints or --save-interval" if count > 1 else ""
        raise ArenoError(
            f"A checkpoint takes {each_bytes / 1e9:.1f} GB{others}, but {folder.path} has "
            f"{free / 1e9:.1f} GB free. Free some{fewer}, or choose another --save-path."
        )


def _most_new_at_once(config: RunConfig, steps: float, stored: int) -> int:
    """A run with no end that keeps every checkpoint can only be checked for the next one."""
    is_ranked = config.holds_rows_out
    evaluations = steps / config.eval_interval if is_ranked and config.eval_interval else 0
    saves = steps / config.save_interval
    if config.keep_checkpoints:  # beside those it keeps are the best, and the one being written
        saves = min(max(saves, evaluations), config.keep_checkpoints + is_ranked + 1 - stored)
    else:
        saves += evaluations  # each may be the best so far
    return max(1, math.ceil(saves)) if math.isfinite(saves) else 1
