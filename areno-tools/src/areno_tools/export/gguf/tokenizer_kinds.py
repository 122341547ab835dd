"""Finds which of llama.cpp's tokenizers splits text as a checkpoint's own does.

A GGUF file cannot describe a tokenizer. It holds the vocabulary, and names an algorithm.
"""

from dataclasses import dataclass
from typing import Any

SPACE = "\u2581"  # SentencePiece's spelling of a space

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"


def _pattern(*words: str, digits: str, signs: str) -> str:
    return "|".join([*words, r"\p{N}" + digits, signs, _SPACES])


_LLAMA3 = _pattern(_SUFFIXES, _LEAD + r"\p{L}+", digits="{1,3}", signs=_SIGNS + r"[\r\n]*")
_QWEN2 = _pattern(_SUFFIXES, _LEAD + r"\p{L}+", digits="", signs=_SIGNS + r"[\r\n]*")
_QWEN35 = _pattern(
    _SUFFIXES, _LEAD + r"[\p{L}\p{M}]+", digits="", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_TEKKEN = _pattern(*_CASED_WORDS, digits="", signs=_SIGNS + r"[\r\n/]*")
_GPT4O = _pattern(
    *(f"{word}{_SUFFIXES}?" for word in _CASED_WORDS), digits="{1,3}", signs=_SIGNS + r"[\r\n/]*"
)
# In llama.cpp, a name stands for a pattern, and for `ignore_merges`: whether a word that is in the
# vocabulary is taken whole.
_NAMES = {
    (_LLAMA3, True): "llama-bpe",
    (_LLAMA3, False): "dbrx",
    (_QWEN2, False): "qwen2",
    (_QWEN35, False): "qwen35",
    (_TEKKEN, True): "tekken",
    (_GPT4O, False): "gpt-4o",
}
# For these, llama.cpp has a simpler pattern, which knows no marks and only the case of ASCII.
_APPROXIMATED = ("tekken", "gpt-4o")


@dataclass(frozen=True)
class TokenizerKind:
    model: str
    pre_tokenizer: str = "default"
    adds_space: bool = False
    differences: tuple[str, ...] = ()  # the texts that still get other tokens, told to the user


def cuts_at_marks(program: str) -> str:
    return (
        f"{program} cuts words at combining marks, and this model's tokenizer does not. Hindi, "
        "Thai and other text with such marks gets other tokens there, so check the replies in "
        "those languages."
    )


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return part.get(key, [part]) if part else []


def byte_level(described: dict[str, Any]) -> TokenizerKind:
    """`described` is a tokenizer.json. Raises `LookupError` if llama.cpp has nothing like it."""
    # llama.cpp normalizes nothing. NFC, which Qwen has, changes only text with decomposed accents.
    if any(step["type"] != "NFC" for step in _steps(described["normalizer"], "normalizers")):
        raise LookupError("it lacks the normalizer")
    *steps, last = _steps(described["pre_tokenizer"], "pretokenizers") or [{"type": None}]
    name = None
    if last["type"] == "ByteLevel" and not last["add_prefix_space"]:
        match steps, last["use_regex"], described["model"]["ignore_merges"]:
            case [], True, False:
                name = "gpt-2"
            case [{"type": "Digits", "individual_digits": True}], True, False:
                name = "smollm"
            case [{"type": "Split", "pattern": {"Regex": regex}} as split], False, whole_words:
                if (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True)):
                    name = _NAMES.get((regex, whole_words))
    if not name:
        raise LookupError("it lacks the pre-tokenizer")
    differences = (cuts_at_marks("llama.cpp"),) if name in _APPROXIMATED else ()
    return TokenizerKind("gpt2", name, differences=differences)


def sentencepiece(described: dict[str, Any], chats_start_with_token: bool) -> TokenizerKind:
    """As `byte_level`, for a BPE that was converted from SentencePiece."""
    _check_merges(described["model"])
    steps = _steps(described["normalizer"], "normalizers")
    steps = steps + _steps(described["pre_tokenizer"], "pretokenizers")
    spells_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    if spells_spaces in steps:  # a later split at spaces finds none
        steps = [s for s in steps if s["type"] != "Split" or s["pattern"] != {"String": " "}]
    if steps == [spells_spaces]:
        return TokenizerKind("llama")
    if steps == [{"type": "Prepend", "prepend": SPACE}, spells_spaces]:
        return TokenizerKind("llama", adds_space=True)
    match steps:
        case [{"type": "Metaspace", "replacement": "\u2581", "split": False} as metaspace]:
            return _metaspace(metaspace["prepend_scheme"], chats_start_with_token)
    raise LookupError("it lacks the normalizer or the pre-tokenizer")


def _metaspace(scheme: str, chats_start_with_token: bool) -> TokenizerKind:
    """llama.cpp adds a space at the start and after each special token, or else nowhere."""
    if scheme == "never":
        return TokenizerKind("llama")
    if scheme == "first" and chats_start_with_token:  # chats then get the right tokens
        advice = "In llama.cpp and Ollama, start a raw prompt with a space, as the tokenizer would."
        return TokenizerKind("llama", differences=(advice,))
    difference = (
        "llama.cpp adds a space at the start of a prompt and after each special token, also where "
        "this model's tokenizer adds none."
    )
    return TokenizerKind("llama", adds_space=True, differences=(difference,))


def _check_merges(model: dict[str, Any]) -> None:
    """SentencePiece has no list of merges, and joins any two tokens that spell a third."""
    vocab, merges = model["vocab"], {*map(tuple, model["merges"])}
    if model["ignore_merges"] or any(
        word[:cut] in vocab and word[cut:] in vocab and (word[:cut], word[cut:]) not in merges
        for word in vocab
        for cut in range(1, len(word))
    ):
        raise LookupError("it would join tokens that the merges keep apart")
    if any(f"<0x{byte:02X}>" not in vocab for byte in range(128, 256)):
        raise LookupError("it needs a token for every byte")
