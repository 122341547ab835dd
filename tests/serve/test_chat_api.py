"""Chat and text completions work through the official client, whole and streamed."""

import openai
import pytest
import torch

from helpers import tiny
from helpers.servers import HELLO, TOKENIZER, both_ways


def test_greedy_text_and_logprobs_are_transformers(client, byte_ckpt):
    reply = both_ways(client, temperature=0, max_tokens=12, logprobs=True, top_logprobs=3)
    oracle = tiny.oracle(byte_ckpt)
    prompt = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tokens = tiny.oracle_greedy(oracle, prompt, 12)
    assert reply.choices[0].message.content == TOKENIZER.decode(tokens, skip_special_tokens=True)
    top = (
        oracle(torch.tensor([prompt + tokens]))
        .logits[0, len(prompt) - 1 : -1]
        .log_softmax(1)
        .topk(3)
    )
    ours = [
        [candidate.logprob for candidate in entry.top_logprobs]
        for entry in reply.choices[0].logprobs.content
    ]
    assert torch.allclose(torch.tensor(ours), top.values, atol=1e-4)
    again = client.chat.completions.create(model="m", messages=HELLO, max_completion_tokens=2).usage
    assert (again.prompt_tokens, again.completion_tokens) == (len(prompt), 2)
    assert again.prompt_tokens_details.cached_tokens == len(prompt) - 1


def test_a_seed_fixes_each_of_n_different_choices(client):
    def texts(seed):
        return [
            choice.message.content
            for choice in both_ways(client, n=3, seed=seed, top_p=0.9).choices
        ]

    assert texts(1) == texts(1) != texts(-1) and len(set(texts(1))) == 3


def test_penalties_and_bias_follow_openais_formula(client, byte_ckpt):
    oracle, tokens, bias = tiny.oracle(byte_ckpt), [9, 10, 11], {40: 9.0, 41: 8.0, 0: -100}
    for _ in range(16):
        logits = oracle(torch.tensor([tokens])).logits[0, -1].detach()
        counts = torch.bincount(torch.tensor(tokens[3:], dtype=torch.long), minlength=len(logits))
        logits[list(bias)] += torch.tensor(list(bias.values()))
        tokens.append(int((logits - 0.7 * counts - 1.5 * (counts > 0)).argmax()))
    reply = client.completions.create(
        model="m",
        prompt=tokens[:3],
        temperature=0,
        max_tokens=16,
        logit_bias=bias,
        frequency_penalty=0.7,
        presence_penalty=1.5,
    )
    assert reply.choices[0].text == TOKENIZER.decode(tokens[3:], skip_special_tokens=True)
    assert 2 < len(set(tokens[3:])) < 16


@pytest.mark.parametrize("limit", [0, 3])
def test_echo_scores_the_prompt(client, byte_ckpt, limit):
    # The client's types allow no null log-prob, which OpenAI's own first token has too.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="none")
    options = {
        "model": "m",
        "prompt": ["héllo", "ab"],
        "echo": True,
        "logprobs": 1,
        "max_tokens": limit,
        "seed": 0,
    }
    first, second = lenient.completions.create(**options).choices
    expected = tiny.oracle_logprobs(tiny.oracle(byte_ckpt), TOKENIZER.encode("héllo")).tolist()
    assert first.logprobs.token_logprobs[:6] == [
        None,
        *(pytest.approx(e, abs=1e-4) for e in expected),
    ]
    assert (
        first.logprobs.text_offset[:6] == [0, 1, 2, 2, 3, 4]
        and len(second.logprobs.tokens) == 1 + limit
    )
    pieces = [
        c for chunk in lenient.completions.create(**options, stream=True) for c in chunk.choices
    ]
    assert "".join(piece.text for piece in pieces if piece.index == 0) == first.text
    assert first.text.startswith("héllo") and first.finish_reason == "length"


def test_a_stop_string_never_shows_and_characters_stay_whole(client, say):
    say("é🌍 ST STOP more")
    (choice,) = both_ways(client, stop=["STOP", "never"]).choices
    assert (choice.message.content, choice.finish_reason) == ("é🌍 ST ", "stop")


def test_roles_parts_and_template_options_reach_the_template(client, say):
    prompts = say("<think>kept</think>")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    reply = both_ways(
        client, [{"role": "developer", "content": parts}], extra_body=extra, user="me"
    )
    assert (
        prompts[0] == "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n<think></think>"
    )
    assert reply.choices[0].message.content == "<think>kept</think>"
