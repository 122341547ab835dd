"""A reply's text, made token by token, against the tokenizer's decoding of the whole."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from areno.plugin import Chat
from areno_serve.decoding.vocabulary import Vocabulary
from helpers import tiny


def sentencepiece():
    """Returns a tokenizer in Llama 2's style: "▁" is a space, and rare characters become bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    ids = {name: index for index, name in enumerate(names)}
    core = Tokenizer(models.BPE(ids, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


BYTE_LEVEL, SENTENCEPIECE = Chat(tiny.byte_tokenizer()), Chat(sentencepiece())


def streamed(chat, tokens, continues_text=False):
    detokenizer = Vocabulary(chat, len(chat.tokenizer)).detokenizer(continues_text)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@pytest.mark.parametrize("chat", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte level", "sentencepiece"])
@given(text=st.text(" ab\né日🙂", max_size=12))
def test_whole_characters_come_out_as_soon_as_they_end(chat, text):
    *chunks, rest = streamed(chat, chat.encode(text))
    assert ("".join(chunks), rest) == (text, "")


@given(tokens=st.lists(st.integers(0, len(BYTE_LEVEL.tokenizer) - 1), max_size=20))
def test_any_bytes_give_what_the_whole_decodes_to(tokens):
    assert "".join(streamed(BYTE_LEVEL, tokens)) == BYTE_LEVEL.decode(tokens)


def test_a_completion_keeps_its_first_space_and_a_reply_does_not():
    tokens = SENTENCEPIECE.encode("a b")
    assert "".join(streamed(SENTENCEPIECE, tokens, continues_text=True)) == " a b"
    assert "".join(streamed(SENTENCEPIECE, tokens)) == "a b"


@given(tokens=st.lists(st.sampled_from([*"é日🙂\n".encode(), 0x80, 256, 257, 259]), max_size=20))
def test_a_stray_byte_spoils_nothing_before_or_after_it(tokens):
    words = {256: b" ", 257: b"a", 259: b" a"}
    expected = b"".join(words.get(t) or bytes([t]) for t in tokens).decode(errors="replace")
    assert "".join(streamed(SENTENCEPIECE, tokens, continues_text=True)) == expected
