"""These helpers start real servers, and make a random model say what a test needs."""

import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

from areno import ops
from areno.engine import engine, sampler
from areno.run.inference import inference_driver
from areno.run.inputs import open_chat
from areno_serve.http.app import Api
from areno_serve.http.callers import one_key
from areno_serve.http.listener import HttpThread, bind
from areno_serve.http.model import Model
from areno_serve.settings import ServeConfig
from helpers import templates, tiny


def client_for(url, key="none"):
    # Strict: each reply and each chunk must fit the client's own types.
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


def anthropic_client(openai_client, key="none"):
    url = str(openai_client.base_url).removesuffix("/v1/")
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
    )


def prompts_under(monkeypatch, template_name):
    """Returns the list in which the text of each prompt to `templates.save`'s model is put."""
    tokenizer, prompts = templates.tokenizer_for(template_name), []
    script(monkeypatch, lambda prompt: prompts.append(tokenizer.decode(prompt)) or [])
    return prompts


@contextmanager
def server_process(*flags, command="serve"):
    words = [sys.executable, "-m", "areno", command, "--port", "0", *map(str, flags)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            yield SimpleNamespace(process=process, url=url, client=client_for(url))
        finally:
            process.kill()


def metrics(url):
    with urllib.request.urlopen(url.replace("/v1", "/metrics")) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def script(monkeypatch, reply_to):
    """Each request draws the tokens `reply_to(prompt tokens)`, with the model's true log-probs."""
    describe, sample = engine.sampling_metadata, sampler.sample
    submit, lines, rows = engine.Engine.submit, {}, []

    def submitting(self, prompt, params, **options):
        params = params.model_copy()
        lines[id(params)] = params, [*reply_to(list(prompt))]
        return submit(self, prompt, params, **options)

    def describing(requests, *rest):
        rows[:] = [(each.params, len(each.logprobs), [*each.drafted]) for each in requests]
        return describe(requests, *rest)

    def sampling(logits, metadata):
        found = sample(logits, metadata)
        for row, (settings, sampled, drafted) in enumerate(rows):
            # A request left over from before the script has no line, and nor has a wrong draft.
            line = lines.get(id(settings), (None, []))[1][sampled:]
            if len(drafted) < len(line) and line[: len(drafted)] == drafted:
                found["tokens"][row] = token = line[len(drafted)]
                temperature = torch.tensor([settings.logprob_temperature])
                found["logprobs"][row] = ops.token_logprobs(
                    logits[row, None], temperature, torch.tensor([token])
                )[0]
        return found

    monkeypatch.setattr(engine.Engine, "submit", submitting)
    monkeypatch.setattr(engine, "sampling_metadata", describing)
    monkeypatch.setattr(sampler, "sample", sampling)


HELLO = [{"role": "user", "content": "hello"}]
CITY = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Rome"]},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("f", "a.g")
]
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "🌍", "days": 2}}\n</tool_call>'
TOKENIZER = tiny.byte_tokenizer()


@contextmanager
def serving(
    path,
    parser=None,
    key=None,
    max_queue=64,
    ranks=(),
    fetch=False,
    seats=16,
    default_max_tokens=24,
    **options,
):
    sizes = dict(zip(("world_size", "tp_size"), ranks, strict=False))
    driver = inference_driver(str(path), "hf", max_running_prompts=seats, **sizes)
    chat, done = open_chat(driver, ServeConfig(model_path=str(path), **options)), threading.Event()
    driver.start()
    service = driver.service
    model = Model("tiny", service, chat, chat.tool_parser(parser), fetch)
    thread = threading.Thread(target=service.run, args=(done.is_set, True))
    thread.start()
    try:
        with HttpThread(
            Api(model, one_key(key, model, default_max_tokens), max_queue).application(),
            bind("127.0.0.1", 0),
        ) as listener:
            yield client_for(f"{listener.url}/v1")
    finally:
        done.set()
        thread.join()
        driver.close()


def both_ways(client, messages=HELLO, **options):
    """The whole reply, checked to be the sum of the stream."""
    options = {"model": "any", "messages": messages, "seed": 1} | options
    whole = client.chat.completions.create(**options)
    chunks = list(
        client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        )
    )
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        for key in ("content", "reasoning_content"):
            assert "".join(getattr(each.delta, key, "") or "" for each in own) == (
                getattr(choice.message, key, "") or ""
            )
        calls = [call for each in own for call in each.delta.tool_calls or ()]
        assert [(c.index, c.function.name, c.function.arguments) for c in calls] == [
            (index, c.function.name, c.function.arguments)
            for index, c in enumerate(choice.message.tool_calls or ())
        ]
        assert [each.finish_reason for each in own if each.finish_reason] == [choice.finish_reason]
        entries = [entry for each in own if each.logprobs for entry in each.logprobs.content]
        assert entries == (choice.logprobs.content if choice.logprobs else [])
    return whole
