"""Escaping of a template's control tokens where a message only quotes them.

Otherwise a quoted end marker would end the turn, and a user's text could forge a system turn.
`transformers` wraps each quote in two private-use characters, and tokenises around them.
"""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

from areno.base.errors import ArenoError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def quoted(value: Any, markers: re.Pattern[str]) -> Any:
    """Returns `value`, a string or a structure of them, with its `markers` wrapped as quotes."""
    from transformers.utils.chat_template_utils import mark_control_tokens

    return mark_control_tokens(value, markers)


@cache
def quote_marks() -> str:
    """Returns the two characters around a quote. An empty quote forces a token boundary."""
    return quoted("", re.compile("^"))


def unquoted(text: str) -> str:
    return text.translate(dict.fromkeys(map(ord, quote_marks())))


def encode_quoted(tokenizer: "PreTrainedTokenizerBase", text: str) -> list[int]:
    from transformers.utils.chat_template_utils import encode_marked_chat

    if not any(mark in text for mark in quote_marks()):
        return tokenizer.encode(text, add_special_tokens=False)
    try:
        return encode_marked_chat(tokenizer, text)
    except ValueError as error:
        raise ArenoError(
            f"the text quotes a marker that this tokenizer cannot spell: {error}"
        ) from error
