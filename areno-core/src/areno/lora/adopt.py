"""Finds a saved adapter's base model, and applies its quantization, tokens and tensors to it."""

from contextlib import suppress
from pathlib import Path

from tokenizers import AddedToken

from areno.base.config import Hub
from areno.base.errors import ArenoError
from areno.base.records import LOCK_FILE, checkpoint_of
from areno.checkpoint.build import build_skeleton
from areno.checkpoint.hubs import download_model, may_be_on_hub
from areno.checkpoint.source import STAMP_FILE, Source, in_any_wrapper, is_adapter, read_json
from areno.checkpoint.vocabulary import add_tokens, resize, vocab_size
from areno.checkpoint.weights import checkpoint_name
from areno.lora.plan import (
    WEIGHTS_FILE,
    adapter_shapes,
    base_of,
    head_repeats_embeddings,
    name_of,
    read_plan,
    stored_shapes,
)

_TOKENIZER_FILE = "tokenizer.json"
_TOKEN_SETTINGS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"


def adopt_adapter(source: Source, folder: Path) -> None:
    """Takes over the adapter's quantization, its added tokens, and the base's tensors in it."""
    plan, shapes = read_plan(folder), stored_shapes(folder)
    source.quantize = read_json(folder / STAMP_FILE).get("quantize")
    keys = {name_of(key): key for key in shapes if key not in plan.redundant}
    source.replaced = {in_any_wrapper(n): (folder / WEIGHTS_FILE, keys[n]) for n in plan.replaced}
    paths = "embedding.weight", "head.weight"
    embedding, head = (in_any_wrapper(checkpoint_name(source.adapter, path)) for path in paths)
    is_copied = embedding in map(in_any_wrapper, plan.copied)
    if plan.is_tied and is_copied and head_repeats_embeddings(folder, source):
        source.replaced.pop(head, None)  # it is the trained copy, and no part of the base
    is_head_alone = head in source.replaced and embedding not in map(in_any_wrapper, keys)
    if is_head_alone and build_skeleton(source).head is None:  # a tied head is the embeddings
        source.replaced[embedding] = source.replaced[head]
    _add_its_tokens(source, folder, {token for each in plan.tokens.values() for token in each})
    for name, key in keys.items():
        if in_any_wrapper(name) in (embedding, head) and shapes[key][0] != vocab_size(source):
            resize(source, shapes[key][0])


def score_count(folder: Path) -> int:
    """Returns the outputs of a sequence classifier's adapter, or 0 if it has no score head."""
    return adapter_shapes(folder).get("score.weight", [0])[0]


def _add_its_tokens(source: Source, folder: Path, trained: set[int]) -> None:
    path, own = folder / _TOKENIZER_FILE, source.side_files.get(Path(_TOKENIZER_FILE))
    if not (path.is_file() and source.has_tokenizer) or (path.read_bytes() == own and not trained):
        return
    known = source.tokenizer.get_vocab()
    listed = sorted(read_json(path).get("added_tokens", ()), key=lambda token: token["id"])
    new = [t for t in listed if t["content"] not in known or t["id"] in trained]
    tokens = [AddedToken(**{key: token[key] for key in _TOKEN_SETTINGS}) for token in new]
    if add_tokens(source, tokens) != [token["id"] for token in new]:
        raise ArenoError(
            f"The tokenizer of {folder} is not that of {source.name} with tokens added. The "
            "adapter must be made for this model."
        )


def find_model(name: str, hub: Hub = "hf") -> tuple[str, Path | None]:
    """Returns the model and adapter for `name`, which may be a model, a LoRA adapter or a run."""
    folder = Path(name).expanduser()
    if (checkpoint := checkpoint_of(folder)) != folder:
        name = str(folder := checkpoint)
    elif (folder / LOCK_FILE).exists() and not any(folder.glob("*.safetensors")):
        raise ArenoError(f"The run {name} has not saved a checkpoint yet.")
    elif not folder.exists() and may_be_on_hub(name):
        with suppress(ArenoError):  # opening the model will say what is wrong
            folder = download_model(name, hub, ["*config.json"])
        if is_adapter(folder):  # or a model, whose weights are not here yet
            patterns = ["*.json", "*.jinja", WEIGHTS_FILE, "model.safetensors"]
            folder = download_model(name, hub, patterns, beside=folder)
    return (base_of(folder), folder) if is_adapter(folder) else (name, None)
