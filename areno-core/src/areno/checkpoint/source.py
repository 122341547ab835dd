"""A checkpoint's config, tokenizer and files. Hub weights are downloaded only when needed."""

import glob
import json
import re
import zlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from areno.base.config import Hub
from areno.base.errors import ArenoError
from areno.base.records import checkpoint_of, refuse_newer
from areno.checkpoint.hubs import download_model, may_be_on_hub
from areno.checkpoint.model_files import SIDE_FILES, may_load, named_modules, side_paths
from areno.nn.adapter import ModelAdapter
from areno.plugins.registry import installed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PAGE = 4096
_SCORER = "ForSequenceClassification"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spm.model")
_CHANGES = (
    "config",
    "quantize",
    "replaced",
    "added_tokens",
    "new_rows",
    "stored_vocab_size",
    "has_new_head",
)
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_config.json"
GENERATION_FILE = "generation_config.json"
STAMP_FILE = "areno.json"


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`, or an empty dict if there is no such file."""
    return _parse_json(path.read_bytes() if path.is_file() else b"{}", path)


def _parse_json(data: bytes, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(data)
    except ValueError as error:
        raise ArenoError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ArenoError(f"{path} must hold a JSON object.")
    return content


def in_any_wrapper(name: str) -> str:
    """Returns a tensor's name without the wrappers that it starts with. They differ with the class
    that `peft` was given: a model with a vision tower may be loaded with it or without."""
    return re.sub(r"^((base_model|model|language_model)\.)+", "", name)


def is_adapter(folder: Path) -> bool:
    """Some trainers save the base's config beside an adapter, so only weights make it a model."""
    has_weights = any((folder / name).is_file() for name in ("model.safetensors", INDEX_FILE))
    is_model = has_weights and (folder / "config.json").is_file()
    return (folder / ADAPTER_FILE).is_file() and not is_model


class Source:
    """A checkpoint to start from, named by a folder or a hub id."""

    def __init__(self, name: str | Path, hub: Hub = "hf", model_impl: str = "auto") -> None:
        self.name, self.hub, self.model_impl = str(name), hub, model_impl
        local = checkpoint_of(Path(name).expanduser())
        self._on_hub = not local.exists()
        if local.is_file():
            raise ArenoError(f"{name} is a file. Give the checkpoint's folder.")
        self.folder = (
            self._download([*SIDE_FILES, ADAPTER_FILE, STAMP_FILE])
            if self._on_hub
            else local.resolve()
        )
        if self._on_hub and is_adapter(self.folder):  # unless it also has a model's weights
            self._download(["model.safetensors", INDEX_FILE], beside=self.folder)
        if is_adapter(self.folder):
            raise ArenoError(
                f"{name} is a LoRA adapter. Give its base model here and the adapter as "
                "--lora-adapter-path, or merge them with `areno export --merge`."
            )
        if not (self.folder / "config.json").is_file():
            raise ArenoError(f"{name} has no config.json, so it is not a model folder.")
        self.config = read_json(self.folder / "config.json")
        self.has_custom_template = False
        self.has_new_head = False  # it is a language model that is to become a scorer
        # A saved adapter and added tokens change the model from what its files hold.
        self.quantize: str | None = None  # the format to keep it in, unless the user names one
        self.replaced: dict[str, tuple[Path, str]] = {}  # the file and key that a tensor comes from
        self.added_tokens: list[int] = []  # the ids of those that the user has asked for
        self.new_rows: dict[int, list[int]] = {}  # each new token's ids in the old vocabulary
        self.stored_vocab_size: int | None = None  # the size on disk, if `config` was resized
        if self._on_hub and named_modules(self.folder):
            self._download(["*.py"], beside=self.folder)
        # These are held in memory, so that saving works even if the folder is gone by then.
        self.side_files = {
            path.relative_to(self.folder): path.read_bytes()
            for path in side_paths(self.folder)
            if may_load(path, self.folder)
        }
        refuse_newer(read_json(self.folder / STAMP_FILE).get("format_version", 0), name)

    def side_json(self, name: str) -> dict[str, Any]:
        return _parse_json(self.side_files.get(Path(name), b"{}"), self.folder / name)

    def config_copy(self) -> dict[str, Any]:
        """Returns a copy for an adapter, with the infinities that `transformers` spells out."""
        return json.loads(
            json.dumps(self.config),
            object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each,
        )

    @property
    def architecture(self) -> str:
        if not self.config.get("architectures"):
            raise ArenoError(f"The config.json of {self.name} lists no 'architectures'.")
        return self.config["architectures"][0].replace(_SCORER, "ForCausalLM")

    @property
    def fallback(self) -> str | None:
        """Returns the name of the fallback that runs the model, or None for a native adapter."""
        if self.model_impl != "auto":
            return None if self.model_impl == "native" else self.model_impl
        is_native = self.architecture in installed().names("model_adapters")
        return None if is_native else next(iter(installed().names("model_fallbacks")), None)

    @cached_property
    def adapter(self) -> ModelAdapter:
        if not (name := self.fallback):
            return installed().load("model_adapters", self.architecture)
        adapter_for = installed().load("model_fallbacks", name)
        try:
            return adapter_for(self.config_copy())
        except ArenoError as error:
            missing = installed().explain_missing("model_adapters", self.architecture)
            raise ArenoError(
                f"The {name} fallback cannot run {self.name}. {error}"
                + f" {missing}" * (self.model_impl == "auto")
            ) from error

    @property
    def is_scorer(self) -> bool:
        return any(name.endswith(_SCORER) for name in self.config.get("architectures") or ())

    def make_scorer(self) -> None:
        """Makes this a sequence classifier with one output, for this process and all it saves."""
        if "ForCausalLM" not in self.architecture:
            raise ArenoError(f"{self.name} has no form in transformers that scores a text.")
        self.has_new_head, tokenizer = self.has_new_head or not self.is_scorer, self.tokenizer
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.config |= {
            "architectures": [self.architecture.replace("ForCausalLM", _SCORER)],
            "id2label": {"0": "LABEL_0"},
            "label2id": {"LABEL_0": 0},
            "pad_token_id": pad,
        }

    @property
    def location(self) -> str:
        """Returns a name that finds this checkpoint from any working directory."""
        return self.name if self._on_hub and self.hub == "hf" else str(self.folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the name and the changes, so that another rank opens the files itself."""
        changes = {name: vars(self)[name] for name in _CHANGES}
        return (
            Source,
            (self.name if self._on_hub else self.folder, self.hub, self.model_impl),
            changes,
        )

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        if not self.has_tokenizer:
            raise ArenoError(f"{self.name} has no tokenizer. Copy its tokenizer files into it.")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise ArenoError(f"Cannot load the tokenizer of {self.name}: {error}") from error

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """Returns the end tokens of every config and the tokenizer, as each may lack some."""
        stated = [
            self.config.get("eos_token_id"),
            (self.config.get("text_config") or {}).get("eos_token_id"),
            self.side_json(GENERATION_FILE).get("eos_token_id"),
            self.tokenizer.eos_token_id if self.has_tokenizer else None,
        ]
        lists = (ids if isinstance(ids, list) else [ids] for ids in stated if ids is not None)
        return frozenset(token for ids in lists for token in ids)

    @property
    def pad_id(self) -> int | None:
        """Returns the token that `transformers` takes for padding when the model scores a text."""
        configs = self.config, self.config.get("text_config") or {}
        return next((c["pad_token_id"] for c in configs if c.get("pad_token_id") is not None), None)

    @cached_property
    def weight_files(self) -> list[Path]:
        if self._on_hub and not (self.folder / "model.safetensors").is_file():
            self._download(["model.safetensors", INDEX_FILE], beside=self.folder)
        if (self.folder / "model.safetensors").is_file():
            return [self.folder / "model.safetensors"]
        names = sorted(set(read_json(self.folder / INDEX_FILE).get("weight_map", {}).values()))
        if not names:
            raise ArenoError(
                f"{self.name} has no model.safetensors or {INDEX_FILE}. Pickled weights are not "
                "read: convert them with transformers' save_pretrained."
            )
        if any(".." in Path(n).parts or not re.fullmatch(r"[^/].*\.safetensors", n) for n in names):
            raise ArenoError(f"The {INDEX_FILE} of {self.name} lists a file that is not its own.")
        if self._on_hub:
            self._download([*map(glob.escape, names)], beside=self.folder)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise ArenoError(f"{self.name} lacks {', '.join(missing)}. Download it again.")
        return [self.folder / name for name in names]

    def weights_checksum(self, *others: Path, tails_only: bool = False) -> int:
        """Returns a checksum of 1,024 pages spread evenly over each weight file, and over `others`,
        such as an adapter's.

        `tails_only` reads each file's last MiB instead, as a run's `inputs` record it. Models
        that end in the same tensors, such as a frozen vision tower, then share a checksum.
        """
        checksum = 0
        for path in (*self.weight_files, *others):
            size = path.stat().st_size
            first = max(0, size - (1 << 20)) if tails_only else 0
            stride = _PAGE if tails_only else max(_PAGE, size // 1024)
            with path.open("rb") as file:
                for start in range(first, size, stride):
                    file.seek(start)
                    checksum = zlib.crc32(file.read(_PAGE), checksum)
        return checksum

    def _download(self, patterns: list[str], beside: Path | None = None) -> Path:
        if not may_be_on_hub(self.name):
            raise ArenoError(f"The checkpoint folder {self.name} does not exist.")
        return download_model(self.name, self.hub, patterns, beside)
