"""Runs a reward model that is no decoder with one score, such as an encoder, in `transformers`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from areno.internal import Placement, Source
from areno.plugin import ArenoError, Chat
from areno_models_transformers.classifier_weights import label_count, load_classifier

Message = Mapping[str, Any]


class TextPair(list[int]):
    """The token ids of two texts. `token_types` says which text each belongs to, if it is known."""

    token_types: list[int] | None = None


class Classifier:
    def __init__(self, base: Source, adapter: Path | None, label: str | None) -> None:
        """Checks the config and the tokenizer, and reads no weights until `load`."""
        self._base, self._adapter, self._name = base, adapter, str(adapter or base.name)
        count = label_count(adapter) if adapter else None
        if not (base.is_scorer or count):
            raise ArenoError(
                f"{self._name} is no reward model: use a ForSequenceClassification one."
            )
        try:
            self._config = _config_with(count, base.folder, adapter)
            with torch.device("meta"):
                self._model = AutoModelForSequenceClassification.from_config(self._config)
            self._chat = Chat(_tokenizer_of(base, adapter))
        except Exception as error:  # a model's own code may raise anything
            raise ArenoError(f"transformers cannot run {self._name}: {error}") from error
        self._labels = [self._config.id2label[i] for i in range(self._config.num_labels)]
        self._index = _label_index(self._name, self._labels, label)
        self.context_len = _context_len(self._model, self._chat.tokenizer)

    @property
    def description(self) -> str:
        text = f"The reward model {self._name} runs in transformers"
        if len(self._labels) == 1:
            return f"{text}."
        what = "its output for" if self._is_regression else "the probability of"
        return f"{text}, and gives {what} '{self._labels[self._index]}' (--reward-label)."

    def nbytes(self, placement: Placement) -> int:
        count: int = sum(parameter.numel() for parameter in self._model.parameters())
        return count * self._dtype(placement).itemsize

    def load(self, placement: Placement) -> None:
        size, dtype = len(self._chat.tokenizer), self._dtype(placement)
        model = load_classifier(self._base, self._adapter, self._config, dtype, size)
        self._model = model.to(placement.device).eval().requires_grad_(False)

    def encode_conversation(self, messages: Sequence[Message]) -> list[int]:
        """Uses the chat template, or else makes a pair of the last message and all before it."""
        tokenizer = self._chat.tokenizer
        if tokenizer.chat_template:
            shown = [{**each, "content": _text_of(each)} for each in messages]
            return self._chat.encode_conversation(shown)
        *prompt, reply = map(_text_with_calls, messages)
        # A reply that spells a separator must not be able to pass for two texts.
        encoded = tokenizer("\n".join(prompt), reply, split_special_tokens=True, verbose=False)
        pair = TextPair(encoded["input_ids"])
        pair.token_types = encoded.get("token_type_ids")
        return pair

    @torch.no_grad()
    def score(self, tokens: Sequence[int]) -> float:
        """Scores one row. It is never padded, so no other row can change its score."""
        self._check(tokens)
        inputs = {"input_ids": tokens, "attention_mask": [1] * len(tokens)}
        if isinstance(tokens, TextPair) and tokens.token_types:
            inputs["token_type_ids"] = tokens.token_types
        device = self._model.device
        tensors = {name: torch.tensor([[*row]], device=device) for name, row in inputs.items()}
        outputs = self._model(**tensors).logits[0].float()
        if self._config.problem_type == "multi_label_classification" and len(outputs) > 1:
            outputs = outputs.sigmoid()
        elif not self._is_regression:
            outputs = outputs.softmax(0)
        return float(outputs[self._index])

    @property
    def _is_regression(self) -> bool:
        return len(self._labels) == 1 or self._config.problem_type == "regression"

    def _dtype(self, placement: Placement) -> torch.dtype:
        """A model that was published in fp32 stays so: encoders often lose much in 16 bits."""
        is_narrow = self._config.dtype in (torch.bfloat16, torch.float16)
        return placement.dtype if is_narrow else torch.float32

    def _check(self, tokens: Sequence[int]) -> None:
        if len(tokens) > self.context_len:
            raise ArenoError(
                f"A sequence has {len(tokens)} tokens; {self._name} takes {self.context_len}."
            )
        if not 0 <= min(tokens) <= max(tokens) < len(self._model.get_input_embeddings().weight):
            raise ArenoError(f"A token is outside the vocabulary of {self._name}.")


def _config_with(count: int | None, folder: Path, adapter: Path | None) -> Any:
    """Returns the base's config, with the labels of an adapter whose head has `count` outputs."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if adapter and (adapter / "config.json").is_file():  # only it can name the adapter's labels
        beside = AutoConfig.from_pretrained(adapter, trust_remote_code=False)
        if beside.num_labels == count:
            config.id2label, config.label2id = beside.id2label, beside.label2id
            config.problem_type = beside.problem_type
    if count and count != config.num_labels:
        config.num_labels, config.problem_type = count, None
    return config


def _tokenizer_of(base: Source, adapter: Path | None) -> Any:
    if adapter and (adapter / "tokenizer.json").is_file():
        return AutoTokenizer.from_pretrained(adapter, trust_remote_code=False)
    return base.tokenizer


def _label_index(name: str, labels: list[str], wanted: str | None) -> int:
    """Of two labels, the second is the positive class by convention. More have no default."""
    if len(labels) == 1 and wanted is not None:
        raise ArenoError(f"{name} gives one score, and has no labels. Drop --reward-label.")
    if wanted is None and len(labels) <= 2:
        return len(labels) - 1
    if wanted not in labels:
        raise ArenoError(
            f"{name} has the labels {', '.join(map(repr, labels))}. Name the one to reward with "
            "--reward-label."
        )
    return labels.index(wanted)


def _context_len(model: nn.Module, tokenizer: Any) -> int:
    config: Any = model.config
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if positions <= 0:  # its positions are relative
        return int(tokenizer.model_max_length)
    for name, module in model.named_modules():
        padding = getattr(module, "padding_idx", None)
        if name.endswith(".position_embeddings") and padding is not None:
            return int(positions - padding - 1)  # as in RoBERTa, they start after the padding's
    return int(positions)


def _text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part.get("text"))


def _text_with_calls(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = [json.dumps(function, ensure_ascii=False) for function in functions]
    return "\n".join(filter(None, [_text_of(message), *calls]))
