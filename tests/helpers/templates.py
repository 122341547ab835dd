"""These helpers give published chat templates a tokenizer, and read what a row trains."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from areno.chat.chat import Chat
from helpers import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
# Those that end in _training are TRL's own edits.
PUBLISHED = sorted(p.stem for p in FOLDER.glob("*.jinja") if not p.stem.endswith("_training"))
FAULTS = Path(__file__).parents[1] / "fixtures/faults"

_SPECIAL = re.compile(
    r"<\|[\w.]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|</?(?:user|assistant)>"
    r"|\[/?INST\]"
)
# Each family's generation_config.json lists the ones that its template writes.
STOPS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|eot|>"),
    *("<|tool_response>", "<|END_OF_TURN_TOKEN|>", "<|return|>", "<|call|>", "</assistant>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<end_of_utterance>", "<|observation|>"),
    "<|content_model_end_sampling|>",
)
_FAMILY_STOPS = {"glm": ["<|user|>"], "phi": ["<|end|>"]}


def text_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(name, bos="<s>", eos="</s>", adds_bos=False):
    """It spells any text, and has merges that span the end of a prompt."""
    template = text_of(name)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("\u010a", "\u010a"), ("\u0120", "W"), (">", "W")]
    vocab = {token: i for i, token in enumerate([*letters, *map("".join, merges)])}
    core = Tokenizer(models.BPE(vocab, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({bos, eos, *_SPECIAL.findall(template)}))
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if adds_bos:
        start = [(bos, core.token_to_id(bos))]
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=start)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=bos,
        eos_token=eos,
        chat_template=template,
        name_or_path=name,
    )


def stop_ids(tokenizer, name):
    stops = {*STOPS, *_FAMILY_STOPS.get(name[:3], ())}
    return sorted(
        i for i, token in tokenizer.added_tokens_decoder.items() if token.content in stops
    )


def chat_for(name):
    tokenizer = tokenizer_for(name)
    return Chat(tokenizer, frozenset(stop_ids(tokenizer, name)))


def save(folder, name, stops=None, variant="qwen3", **options):
    """Saves a tiny checkpoint with a published template."""
    tokenizer = tokenizer_for(name, **options)
    stops = tokenizer.convert_tokens_to_ids(stops) if stops else stop_ids(tokenizer, name)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    tiny.save(folder, variant, eos_token_id=stops, **sizes)
    tokenizer.save_pretrained(folder)
    return folder


def trained_spans(row):
    """Returns the start and the end of each stretch of trained tokens."""
    runs = groupby(enumerate(row.trained_indices()), lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1] + 1) for run in (list(run) for _, run in runs)]


def shown_by_dry_run(output):
    """Returns the text of each row that a dry run printed, with its marks of trained tokens."""
    body = re.split(r"\n\n\d+ rows to train on", output)[0]
    return re.split(r"\n\n[^\n]*, \d+ tokens:\n", body)[1:]


def trained_in(output):
    return [re.findall("«(.*?)»", row, re.DOTALL) for row in shown_by_dry_run(output)]
