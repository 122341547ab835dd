"""Several adapters share one base and one batch, and each answers as it does alone."""

import random
from contextlib import ExitStack

import openai
import pytest

from areno.api import SamplingParams
from areno.plugin import InferenceModel
from areno_serve.adapters.modules import load_modules, open_modules
from areno_serve.settings import ServeConfig
from helpers import tiny
from helpers.adapters import opened, peft_adapter
from helpers.commands import areno, succeeds
from helpers.drafts import Guesser
from helpers.servers import HELLO, anthropic_client, server_process

EVERYWHERE = {"target_modules": ["q_proj", "down_proj", "embed_tokens", "lm_head"]}
TOKEN_ROWS = {"target_modules": ["o_proj"], "trainable_token_indices": [3, 4]}
EXPERTS = {"target_modules": ["v_proj"], "target_parameters": ["experts.down_proj"]}
WIDE = {"target_modules": ["q_proj", "v_proj", "gate_proj"], "r": 16}
KINDS = {
    "qwen3-sliding": [EVERYWHERE, TOKEN_ROWS, WIDE],
    "qwen3-moe": [EXPERTS, {"target_modules": ["v_proj"]}],
    "qwen3.5-text": [{"target_modules": ["in_proj_qkv"]}, WIDE],
}


def replies(engine, requests):
    ids = [engine.submit(p, params, adapter=n, scores_top=top) for n, p, params, top in requests]
    found = {}
    while engine.busy:
        found |= {o.request_id: (o.result, o.prompt_logprobs) for o in engine.step() if o.result}
    return [found[each] for each in ids]


@pytest.mark.parametrize("name", KINDS)
def test_a_reply_in_a_mixed_batch_has_the_bits_that_it_has_alone(family, tmp_path, name):
    base, rng = family(name), random.Random(0)
    folders = [tmp_path / str(number) for number, _ in enumerate(KINDS[name])]
    for folder, options in zip(folders, KINDS[name], strict=True):
        peft_adapter(tiny.oracle(base), folder, **options)
    prompts = [[*range(3, 3 + length)] for length in (1, 20, 37, 37)]
    asked = [
        (prompt, SamplingParams(seed=n, max_new_tokens=rng.randint(5, 20)), rng.choice([None, 1]))
        for n, prompt in enumerate(prompts)
    ]
    config, alone = ServeConfig(model_path=str(base)), []
    for folder in (None, *folders):
        with InferenceModel(str(base), config, folder).loaded() as service:
            alone.append([replies(service.engine, [(0, *each)])[0] for each in asked])
    assert len({str(own) for own in alone}) == len(alone)

    config = config.model_copy(update={"lora_modules": [f"{f.name}={f}" for f in folders]})
    with ExitStack() as stack:
        engine = stack.enter_context((model := InferenceModel(str(base), config)).loaded()).engine
        load_modules(model, open_modules(config, "base"))
        order = [(number, n) for number in range(len(alone)) for n in range(len(asked))]
        known = [asked[n][0] + alone[number][n][0].resp_tokens for number, n in order]
        for drafter in (None, None, None if engine.scheduler.states else Guesser(known)):
            rng.shuffle(order)  # later rounds find every adapter's prefixes in the cache
            engine.drafter = drafter
            found = replies(engine, [(number, *asked[n]) for number, n in order])
            assert found == [alone[number][n] for number, n in order]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_requests_model_picks_the_adapter_with_its_own_template(project, ckpt, ranks):
    train = "run recipe.toml --max-steps 2 --lora-rank 2 --lr 0.05 --reward-in-process"
    succeeds(f"{train} --system-prompt hi --save-path polite")
    peft_adapter(tiny.oracle(ckpt), "other", **WIDE)
    succeeds("export polite merged --merge")
    flags = f"--ckpt {ckpt} --served-model-name base --tp-size {ranks} --lora-modules a/1=polite"
    with server_process(*flags.split(), "--lora-modules", "b=other") as server:
        client, tokenizer = server.client, tiny.tokenizer()
        listed = {each.id: getattr(each, "parent", None) for each in client.models.list()}
        assert listed == {"base": None, "a/1": "base", "b": "base"}
        asked = {"messages": HELLO, "max_tokens": 6, "temperature": 0}
        found = {name: client.chat.completions.create(model=name, **asked) for name in listed}
        assert all(reply.model == name for name, reply in found.items())
        text = "<|turn|>system\nhi<|end|>\n<|turn|>user\nhello<|end|>\n<|turn|>assistant\n"
        greedy = tiny.oracle_greedy(tiny.oracle("merged"), prompt := tokenizer.encode(text), 6)
        assert found["a/1"].choices[0].message.content == tokenizer.decode(greedy)
        assert found["b"].usage.prompt_tokens < found["a/1"].usage.prompt_tokens == len(prompt)
        counted = anthropic_client(client).messages.count_tokens(model="a/1", messages=HELLO)
        assert counted.input_tokens == len(prompt)
        for call in (
            lambda: client.chat.completions.create(model="c", **asked),
            lambda: client.completions.create(model="c", prompt="x"),
            lambda: client.responses.create(model="c", input="x"),
            lambda: client.models.retrieve("c"),
        ):
            with pytest.raises(openai.NotFoundError, match="base, a/1, b"):
                call()


def test_adapters_that_cannot_share_a_base_are_refused_at_the_start(project, ckpt, family):
    peft_adapter(tiny.oracle(ckpt), "plain", **WIDE)
    peft_adapter(tiny.oracle(ckpt), "whole", **WIDE, modules_to_save=["norm"])
    peft_adapter(tiny.oracle(latent := family("deepseek")), "kv", target_modules=["kv_b_proj"])
    with opened(ckpt, lora={"rank": 1}, runtime={"quantize": "int8"}) as trainer:
        trainer.save_checkpoint("small")
    for flags, words in {
        "--lora-modules plain": "takes NAME=PATH",
        "--lora-modules a=plain a=plain": "Two models are named 'a'",
        f"--lora-modules a={ckpt}": "is no LoRA adapter",
        "--lora-modules a=plain --lora-adapter-path plain": "a base with no adapter",
        "--lora-modules a=whole": "trains whole modules",
        "--lora-modules a=plain --lora-modules b=small": "(a: none, b: int8). Give --quantize",
        f"--ckpt {latent} --lora-modules a=plain": "does not fit",
        f"--ckpt {latent} --lora-modules a=kv": "'a' cannot share a batch: layers.",
    }.items():
        result = areno(f"serve --port 0 {flags}" + f" --ckpt {ckpt}" * ("--ckpt" not in flags))
        assert result.exit_code and words in result.output, flags
