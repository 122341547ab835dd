"""Requests to the server, and an agent's turns, may bring images."""

import base64
import http.server
import threading
from pathlib import Path

import openai
import pytest

from helpers.commands import lines, succeeds, write_rows
from helpers.pictures import asking, noise, png
from helpers.servers import HELLO, serving


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(png(picture)).decode()}"


def test_the_server_takes_data_urls_and_fetches_only_if_told_to(with_template):
    class Files(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png(noise(0)))

    def first_logprob(client, source):
        options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
        return (
            client.chat.completions.create(model="m", messages=asking(source), **options)
            .choices[0]
            .logprobs.content[0]
            .logprob
        )

    asked, folder = [], with_template("gemma4-26b")
    with http.server.HTTPServer(("127.0.0.1", 0), Files) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{files.server_port}/a.png"
        with serving(folder) as client:
            expected = first_logprob(client, data_url(noise(0)))
            assert expected != first_logprob(client, data_url(noise(1)))
            for source in (url, str(folder / "config.json"), "data:image/png;base64,AAAA"):
                with pytest.raises(openai.BadRequestError):
                    first_logprob(client, source)
        assert not asked
        with serving(folder, fetch=True) as client:
            assert first_logprob(client, url) == expected
        files.shutdown()


def test_a_reply_that_holds_an_images_placeholder_can_be_sent_back(with_template):
    history = [*asking(data_url(noise(0))), {"role": "assistant", "content": "a<|image_pad|>"}]
    with serving(with_template("qwen3.5")) as client:
        reply = client.chat.completions.create(model="m", messages=history + HELLO, max_tokens=1)
    assert reply.usage.completion_tokens == 1


def test_an_agents_turns_may_bring_images(project, with_template):
    Path("agent.py").write_text(
        f"""
import random
def run_episode(example, client):
    messages = []
    for asked in {[asking(data_url(noise(seed))) for seed in range(2)]}:
        messages += asked
        reply = client.chat.completions.create(model="m", messages=messages)
        messages.append(reply.choices[0].message)
    return random.random()
"""
    )
    succeeds(
        f"train --ckpt {with_template('gemma4-e2b')} --dataset-path rows.jsonl "
        "--agent-fn agent.py --save-path out "
        "--batch-size 1 --n-samples 2 --max-new-tokens 3 --max-steps 1"
    )
    assert lines("out/metrics.jsonl")[0]["train/logprob_gap_max"] < 1e-4
    contexts = [sample["contexts"] for sample in lines("out/samples.jsonl")]
    assert all("".join(text for text, _ in only).count("<|image>") == 2 for (only,) in contexts)


def test_an_agent_can_forward_its_rows_images(project, with_template):
    noise(0).save("a.png")
    write_rows("rows.jsonl", [{"prompt": "q", "image": "a.png"}])
    Path("agent.py").write_text(
        "import random\n"
        "def run_episode(example, client):\n"
        "    client.chat.completions.create(model='m', messages=example['prompt'])\n"
        "    return random.random()\n"
    )
    succeeds(
        f"train --ckpt {with_template('qwen3.5')} --dataset-path rows.jsonl --agent-fn agent.py "
        "--save-path out --batch-size 1 --n-samples 2 --max-new-tokens 3 --max-steps 1"
    )
    assert "<|image_pad|>" * 15 in lines("out/samples.jsonl")[0]["contexts"][0][0][0]
    assert "base64" not in Path("out/samples.jsonl").read_text()
