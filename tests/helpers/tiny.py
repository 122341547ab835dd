"""This module makes tiny random checkpoints, and asks `transformers` about them."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from areno.batch.forest import merge
from areno.checkpoint.build import load_model
from areno.checkpoint.source import Source
from areno.checkpoint.weights import named_views

SPECIALS = ["<|end|>", "<|turn|>", "<|stop|>"]
LETTERS = list(string.ascii_lowercase + string.digits + " \n.,:?+-=")
VOCAB = len(SPECIALS) + len(LETTERS)
EOS = 0
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}brief:{% endif %}{% endif %}"
)

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2", {}),
    "qwen2-yarn": ("Qwen2", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4}}),
    "qwen3": ("Qwen3", {"head_dim": 20, "tie_word_embeddings": True}),
    "qwen3-yarn": ("Qwen3", {"head_dim": 16, "rope_parameters": YARN, "attention_bias": True}),
}


def tokenizer():
    vocab = {token: index for index, token in enumerate(SPECIALS + LETTERS)}
    core = Tokenizer(models.BPE(vocab, [], unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIALS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE
    )


def save(folder, variant, shard_size="1GB", **changes):
    family, extra = VARIANTS[variant]
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 40,
        "intermediate_size": 52,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "bos_token_id": None,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    config = getattr(transformers, f"{family}Config")(
        **json.loads(json.dumps(settings | extra | changes))
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Norms start at one and biases at zero, which would hide a missing or swapped one.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size)
    # transformers reads a Qwen2 folder's tokenizer as Qwen's own, whatever the folder says.
    if family != "Qwen2":
        tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def oracle_logprobs(model, tokens, temperature=1.0):
    """[len(tokens) - 1]: the log-prob of each token after the first."""
    ids = torch.tensor(tokens)
    logits = model(ids[None]).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def oracle_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def ours(folder):
    return load_model(Source(folder))


def our_logits(model, tokens):
    return model.logits(model(merge([tokens])[0]))


def relative_error(actual, expected):
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())


def assert_same_gradients(model, folder, reference, tolerance=1e-4):
    actual = named_views(model, Source(folder).adapter, of=lambda parameter: parameter.grad)
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


BYTE_MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
BYTE_SPECIALS = ["<|im_end|>", "<|im_start|>", "<|eot_id|>", "<|python_tag|>"]
# Ours: ChatML with Hermes calls, which drops the reasoning of earlier turns.
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def byte_tokenizer():
    """It can spell anything, and has one merge, so that "ab" has two spellings."""
    names = [*BYTE_SPECIALS, *BYTE_MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(BYTE_SPECIALS)
    core.add_tokens(BYTE_MARKERS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=TOOL_TEMPLATE
    )


def save_bytes(folder):
    save(folder, "qwen3", vocab_size=272, max_position_embeddings=8192)
    byte_tokenizer().save_pretrained(folder)
    return folder
