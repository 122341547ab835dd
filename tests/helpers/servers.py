"""Starting real servers, and making a random model say what a test needs."""

import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

from areno import ops
from areno.engine import engine, sampler


def client_for(url, key="none"):
    # Strict: each reply and each chunk must fit the client's own types.
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


@contextmanager
def server_process(*flags):
    command = [sys.executable, "-m", "areno", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            yield SimpleNamespace(process=process, url=url, client=client_for(url))
        finally:
            process.kill()


def metrics(url):
    with urllib.request.urlopen(url.replace("/v1", "/metrics")) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def script(monkeypatch, reply_to):
    """Each request draws the tokens `reply_to(prompt tokens)`, with the model's true log-probs."""
    submit, sample = engine.Engine.submit, sampler.sample
    lines = {}

    def submitting(self, prompt, params, *rest):
        params = params.model_copy()
        lines[id(params)] = params, iter(reply_to(list(prompt)))
        return submit(self, prompt, params, *rest)

    def sampling(logits, params, uniforms):
        found = sample(logits, params, uniforms)
        for row, settings in enumerate(params):
            # A request left over from before the script has no line.
            if id(settings) in lines:
                found["tokens"][row] = token = next(lines[id(settings)][1], found["tokens"][row])
                temperature = torch.tensor([settings.logprob_temperature])
                found["logprobs"][row] = ops.token_logprobs(
                    logits[row, None], temperature, torch.tensor([token])
                )[0]
        return found

    monkeypatch.setattr(engine.Engine, "submit", submitting)
    monkeypatch.setattr(sampler, "sample", sampling)
