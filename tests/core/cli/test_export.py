"""An export has the model and its card, and can be sent to a hub."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants

from helpers import tiny
from helpers.commands import areno, lines, succeeds

RUN = "run recipe.toml --reward-in-process --max-steps 2 --eval-rows 2"


class MockHub(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = {"url": f"{constants.ENDPOINT}/me/model"}
        if self.path.endswith("/repos/create"):
            self.server.made = json.loads(body)
        elif "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [each | how for each in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            files = [each["value"] for each in map(json.loads, body.splitlines()[1:])]
            self.server.files = {f["path"]: base64.b64decode(f["content"]) for f in files}
            reply = {"commitUrl": f"{reply['url']}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_response(200 if self.headers["Authorization"] == "Bearer right" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MockHub) as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "right")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(("lora", "library"), [("", "transformers"), ("--lora-rank 2", "peft")])
def test_an_export_has_the_weights_and_a_card_but_no_optimizer(project, lora, library):
    succeeds(f"{RUN} {lora}")
    succeeds("export out model")
    (weights,) = Path("out/final").glob("*.safetensors")
    assert files("model")[weights.name] == weights.read_bytes()
    card = ModelCard.load("model/README.md")
    assert card.data.library_name == library and str(project) not in card.content
    assert f"{lines('out/metrics.jsonl')[-1]['eval/rewards_mean']:.3f} |" in card.text


def test_an_export_can_be_rounded_and_overwrites_nothing(project, ckpt):
    succeeds(f"export {ckpt} model --dtype bfloat16")
    rounded, whole = (tiny.oracle(each).state_dict() for each in ("model", ckpt))
    matrices = [key for key in whole if whole[key].ndim > 1]
    assert all(torch.equal(rounded[key], whole[key].bfloat16().float()) for key in matrices)
    before = files("model")
    assert "overwrites nothing" in areno(f"export {ckpt} model").output
    assert files("model") == before


def test_a_push_sends_every_file_to_a_private_repository(project, ckpt, hub):
    assert "Uploaded" in succeeds(f"export {ckpt} model --push-to-hub me/model")
    assert hub.files == files("model")
    assert hub.made.get("private") or hub.made["visibility"] == "private"


def test_a_refused_push_keeps_the_export(project, ckpt, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "wrong")
    result = areno(f"export {ckpt} model --push-to-hub me/model")
    assert result.exit_code == 1 and "hf auth login" in result.output
    assert "model.safetensors" in files("model")


def test_a_hub_id_may_name_a_revision(project, ckpt, monkeypatch):
    asked = []

    def download(name, revision, **_):
        asked.append((name, revision))
        return ckpt

    def config(name, file, revision):
        return f"snapshots/commit-of-{revision}/{file}"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", config)
    succeeds("export me/model@v2 model")
    assert asked[0] == ("me/model", "commit-of-v2") and "model.safetensors" in files("model")
