"""The server, online RL and an agent run on a null GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.servers import HELLO, client_for
from null_gpu.flags import SAMPLES, TWO_STEPS

AGENT = """
async def run_episode(example, client):
    messages = [{"role": "user", "content": example["prompt"]}]
    for _ in range(2):
        reply = await client.chat.completions.create(model="any", messages=messages, max_tokens=8)
        text = reply.choices[0].message.content or ""
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Sure?"}]
    return float(sum(text.encode()) % 7)
"""
# The requests come together, so that one batch has several ways of sampling.
REQUESTS = [
    {"n": 3},
    {"temperature": 0},
    {"top_p": 0.9, "presence_penalty": 0.5},
    {"logprobs": True, "top_logprobs": 3},
    {"logit_bias": {"40": 5}},
]


@pytest.mark.parametrize(
    ("card", "gpus", "flags"),
    [("H100", 1, ""), ("T4", 1, "--quantize nf4"), ("H100", 2, "--tp-size 2")],
)
def test_the_server_answers_and_stops(machine, model, card, gpus, flags):
    line = f"-m areno serve --ckpt {model('dense')} --port 0 {flags}"
    with machine(card, gpus).started(line) as run:
        chat = client_for(f"{run.url()}/v1").chat.completions

        def ask(options):
            return chat.create(model="any", messages=HELLO, max_tokens=16, **options)

        with ThreadPoolExecutor(len(REQUESTS)) as pool:
            assert all(reply.usage.completion_tokens for reply in pool.map(ask, REQUESTS))
        assert [*ask({"stream": True})][-1].choices[0].finish_reason
        run.process.terminate()
    assert run.log.count("replay")


def test_online_rl_trains_on_its_clients_episodes(gpu, model):
    flags = "--port 0 --max-steps 2 --batch-size 2 --max-new-tokens 16 --lora-rank 16"
    with gpu.started(f"-m areno online --ckpt {model('dense')} {flags}") as run:
        admin = client_for(run.url())
        for episode in range(4):
            session = admin.post("/rl/start_session", cast_to=object, body={})
            client = admin.with_options(api_key=session["api_key"])
            client.chat.completions.create(model="any", messages=HELLO)
            client.post("/rl/set_reward", cast_to=object, body={"reward": episode % 2})
            client.post("/rl/end_session", cast_to=object, body={})
    assert run.log.steps == [1, 2] and run.log.count("replay")


def test_an_agent_trains_on_episodes_of_two_turns(gpu, model):
    (gpu.folder / "agent.py").write_text(AGENT)
    flags = f"--algo grpo --agent-fn agent.py {TWO_STEPS} {SAMPLES}"
    assert gpu.train(f"--ckpt {model('dense')} {flags}").count("replay")
