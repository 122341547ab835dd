"""Which files in a folder belong to a model. No other file there is copied or deleted."""

import json
import re
import warnings
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

_WEIGHTS = re.compile(
    r"(adapter_model|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?|(adapter_)?config\.json"
)
# Libraries read these whenever they find them beside the weights.
_READ_WITH_WEIGHTS = (
    *("generation_config.json", "quantize_config.json", "hf_quant_config.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tokenizer.model.v[0-9]"),
    *("added_tokens.json", "special_tokens_map.json", "vocab.json", "vocab.txt", "merges.txt"),
    "spm.model",
)
_LICENCES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "LICENSE-*")
# These describe a model, and go with every export of it.
SIDE_FILES = ("config.json", *_READ_WITH_WEIGHTS, *_LICENCES)
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(?: import )?(\w+)", re.MULTILINE)


def is_weights_file(name: str) -> bool:
    """Returns whether `name` holds a model's or an adapter's weights, their index or config."""
    return bool(_WEIGHTS.fullmatch(name))


def is_loaded(name: str) -> bool:
    """Returns whether a file `name` that another model left would change how a model loads."""
    return is_weights_file(name) or any(fnmatchcase(name, each) for each in _READ_WITH_WEIGHTS)


def side_paths(folder: Path) -> list[Path]:
    """Returns the side files, and the Python files that the configs name or that those import.
    These are never run here, but other programs cannot open an export without them."""
    found = [path for pattern in SIDE_FILES for path in folder.glob(pattern) if path.is_file()]
    modules = named_modules(folder)
    while modules:
        if (path := folder / f"{modules.pop()}.py").is_file() and path not in found:
            found.append(path)
            modules += _RELATIVE_IMPORT.findall(path.read_text(errors="replace"))
    return found


def named_modules(folder: Path) -> list[str]:
    """Returns the modules that the configs name in `auto_map`."""
    named = []
    for name in (each for each in SIDE_FILES if each.endswith("config.json")):
        with suppress(OSError, ValueError, AttributeError):  # whoever needs the file reports it
            named.append(json.loads((folder / name).read_bytes()).get("auto_map"))
    return re.findall(r'"(\w+)\.\w+"', json.dumps(named))


def is_inside(path: Path, folder: Path) -> bool:
    """Returns whether `path` leads to a file in `folder`, or to a blob of its hub cache."""
    real, folder = path.resolve(), folder.resolve()
    caches = [each.parent for each in folder.parents if each.name.startswith("models--")]
    is_blob = "blobs" in real.parts and any(map(real.is_relative_to, caches))
    return is_blob or real.is_relative_to(folder)


def may_load(path: Path, folder: Path) -> bool:
    """Also accepts a link to another model's file, which has the same name or is a hub's blob.
    Warns of any other link, whose target must not end up in a checkpoint."""
    real = path.resolve()
    is_blob = "blobs" in real.parts and re.fullmatch(r"[0-9a-f]{40,64}", real.name)
    if not (is_own := bool(is_blob) or real.name == path.name or is_inside(path, folder)):
        warnings.warn(f"{path} links out of its folder, and is left out.", stacklevel=1)
    return is_own
