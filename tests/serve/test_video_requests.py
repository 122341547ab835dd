"""Requests to the server, and an agent's rows, may bring videos."""

import base64
from pathlib import Path

import openai
import pytest

from helpers import videos
from helpers.commands import lines, succeeds, write_rows
from helpers.pictures import noise, png
from helpers.servers import HELLO, serving
from helpers.videos import moving, write


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return videos.checkpoint(family("qwen3.5", True), tmp_path_factory.mktemp("model") / "qwen")


def asking(*urls, **fields):
    parts = [{"type": "video_url", "video_url": {"url": url, **fields}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "what?"}]}]


def first_logprob(client, messages):
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    reply = client.chat.completions.create(model="m", messages=messages, **options)
    return reply.choices[0].logprobs.content[0].logprob


def test_a_reply_depends_on_the_order_of_the_frames(folder, tmp_path):
    forwards = videos.data_url(write(tmp_path / "a.mp4", moving(20)))
    backwards = videos.data_url(write(tmp_path / "b.mp4", moving(20)[::-1]))
    frames = [f"data:image/png;base64,{base64.b64encode(png(noise(n))).decode()}" for n in (0, 1)]
    sampled = [{"role": "assistant", "content": "<|video_pad|>"}, *HELLO]
    with serving(folder) as client:
        chats = asking(forwards), asking(backwards), asking(frames), asking(frames[::-1])
        found = [first_logprob(client, chat) for chat in (*chats, chats[0] + sampled, chats[0])]
    assert len(set(found)) == 5 and found[0] == found[-1]


def test_a_bad_video_is_a_400_and_the_server_goes_on(folder, tmp_path):
    path = write(tmp_path / "a.mp4", moving(20))
    good = videos.data_url(path)
    with serving(folder) as client:
        for messages, words in [
            (asking(good[:802]), "damaged"),
            (asking("data:video/mp4;base64,A"), "cannot be read"),
            (asking("data:video/mp4;base64,"), "cannot be read"),
            (asking(path), "must be a data: URL"),
            (asking([path]), "must be a data: URL"),
            (asking([]), "cannot be read"),
            (asking(*[good] * 5), "4 videos"),
            (asking(good, fps=-1), "a video's 'fps' is -1"),
            (asking(good, min_pixels=10**9, max_pixels=10**9), "maximum context.*a video has"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                first_logprob(client, messages)
        assert first_logprob(client, asking(good)) < 0


def test_a_tools_video_is_named_to_a_model_that_takes_none(with_template, tmp_path):
    chat = asking(videos.data_url(write(tmp_path / "a.mp4", moving(4))))
    call = {"id": "1", "type": "function", "function": {"name": "film", "arguments": "{}"}}
    start = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    told = "[The tool returned a video, which you cannot see.]\nwhat?"
    results = [
        {"role": "tool", "tool_call_id": "1", "content": c} for c in (chat[0]["content"], told)
    ]
    with serving(with_template("gemma4-e2b")) as client:
        assert len({first_logprob(client, [*start, result]) for result in results}) == 1
        with pytest.raises(openai.BadRequestError, match="takes no videos"):
            first_logprob(client, chat)


def test_an_agent_can_forward_its_rows_video(project, folder):
    write_rows("rows.jsonl", [{"prompt": "q", "video": write("a.mp4", moving(20))}])
    with Path("a.mp4").open("ab") as file:  # padding makes it larger than a server would take
        file.write((9 << 20).to_bytes(4) + b"free" + bytes((9 << 20) - 8))
    Path("agent.py").write_text(
        "import random\n"
        "def run_episode(example, client):\n"
        "    messages = [*example['prompt']]\n"
        "    for _ in range(2):\n"
        "        reply = client.chat.completions.create(model='m', messages=messages)\n"
        "        messages += [reply.choices[0].message, {'role': 'user', 'content': '?'}]\n"
        "    return random.random()\n"
    )
    succeeds(
        f"train --ckpt {folder} --dataset-path rows.jsonl --agent-fn agent.py "
        "--save-path out --batch-size 1 --n-samples 2 --max-new-tokens 3 --max-steps 1"
    )
    assert lines("out/metrics.jsonl")[0]["train/logprob_gap_max"] == 0
    (context,) = lines("out/samples.jsonl")[0]["contexts"]
    assert context[0][0].count(" seconds>") == 2
