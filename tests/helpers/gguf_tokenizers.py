"""These helpers make small tokenizers of each published kind, trained on the text they split."""

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

# Each known pattern splits these texts in its own way.
PLAIN = "It's McDonald's HTTPServer, I'LL pay 1234567.\n/usr/bin    a\n\n École 你好 Привет x!\n/"
MARKED = " नमस्ते สวัสดี"
CASED = " ÉcoleÉté приветМир"
TEXT = PLAIN + MARKED + CASED


def byte_level(name, ignore_merges=False, normalizer=None, split=(), **changes):
    """Has the pattern that `transformers` knows by `name`. Each word of TEXT is one token, so any
    other way of splitting gives other tokens."""
    split = {"pattern": GGUF_PRE_TOKENIZER_SPLITS[name], "behavior": "isolated", **dict(split)}
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.normalizer, core.decoder = normalizer, decoders.ByteLevel()
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split.pop("pattern")), **split),
            pre_tokenizers.ByteLevel(**{"add_prefix_space": False, "use_regex": False} | changes),
        ]
    )
    letters = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|end|>"], initial_alphabet=letters)
    core.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")


def sentencepiece(kind, dropped_merges=0, **options):
    """`kind` is Gemma or Llama. It lacks the letters of MARKED, so they fall back to bytes."""
    core = Tokenizer(models.BPE())
    lines = (PLAIN + CASED).replace(" ", "\u2581").split("\n")
    core.train_from_iterator([*lines, *["\n\n"] * 3], trainers.BpeTrainer(vocab_size=90))
    pieces = sorted(core.get_vocab(), key=core.token_to_id)
    specials = ["<unk>", "<s>", "</s>", "<pad>", "<mask>"]
    names = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    splits = [(word[:cut], word[cut:]) for word in pieces for cut in range(1, len(word))]
    merges = [pair for pair in splits if {*pair} <= {*pieces}][dropped_merges:]
    vocab = {name: index for index, name in enumerate(names)}
    ends = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    tokenizer = getattr(transformers, f"{kind}Tokenizer")(vocab, merges, **ends | options)
    if kind == "Gemma":  # as the published one does
        spaces = "\u2581" * 2, "\n", "\n\n"
        tokenizer.add_tokens([transformers.AddedToken(each, normalized=False) for each in spaces])
    return tokenizer
