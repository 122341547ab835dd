"""An export has the model and its card, and can be sent to a hub."""

import base64
import hashlib
import json
import shutil
import subprocess
import sys
import threading
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants

from helpers import tiny
from helpers.commands import areno, lines, succeeds, write_rows

RUN = "run recipe.toml --reward-in-process --max-steps 2 --eval-rows 2"


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/tree/" in self.path:
            entry = {"type": "file", "size": 1, "oid": "0"}
            body = json.dumps([entry | {"path": name} for name in self.server.files]).encode()
        else:
            body = self.server.files.get(self.path.rpartition("/")[2], b"")
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = {"url": f"{constants.ENDPOINT}/me/model"}
        if self.path.endswith("/repos/create"):
            self.server.made = json.loads(body)
        elif "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [each | how for each in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            for change in map(json.loads, body.splitlines()[1:]):
                file = change["value"]
                if change["key"] == "deletedFile":
                    del self.server.files[file["path"]]
                else:
                    self.server.files[file["path"]] = base64.b64decode(file["content"])
            reply = {"commitUrl": f"{reply['url']}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_response(200 if self.headers["Authorization"] == "Bearer right" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MockHub) as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        downloads = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setenv("HF_TOKEN", "right")
        server.files = {}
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
    assert "is left as it is" in areno(f"export {ckpt} model").output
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


def test_a_second_merge_uploads_only_its_own_files_and_card(project, hub):
    push = "merged --merge --push-to-hub me/model"
    succeeds(f"{RUN} --lora-rank 2")
    succeeds(f"export out {push}")
    names, mine = (
        {*hub.files},
        {".env": b"KEY=1", "rows.jsonl": b"{}", "model_old.safetensors": b""},
    )
    for name, content in mine.items():
        Path("merged", name).write_bytes(content)
    succeeds(f"{RUN} --lora-rank 3 --save-path second")
    succeeds(f"export second {push}")
    assert {*hub.files} == names and files("merged") == hub.files | mine
    assert b"| lora_rank | 3 |" in hub.files["README.md"]

    edited = files("merged")["README.md"].replace(b"trained", b"privately trained")
    Path("merged/README.md").write_bytes(edited)
    assert "is yours" in succeeds(f"export out {push}")
    assert files("merged")["README.md"] == edited
    assert b"| lora_rank | 2 |" in hub.files["README.md"]


def test_a_repository_holds_the_last_push_and_the_users_files(project, hub):
    succeeds(f"{RUN} --lora-rank 2")
    tiny.save(Path("shards"), "qwen3", shard_size="30KB")
    Path("shards/chat_template.jinja").unlink()
    mine = {"README.md": b"Mine", "data/config.json": b"{}", "model_old.safetensors": b"old"}
    hub.files |= mine
    for number, model in enumerate(["out", "out --merge", "shards", "out --merge", "out"]):
        succeeds(f"export {model} {number} --push-to-hub me/model")
        assert hub.files == files(str(number)) | mine


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_only_a_models_own_files_are_exported(project, lora):
    succeeds(f"{RUN} {lora}")
    succeeds("export out clean")
    shutil.copytree("clean", "used")
    for name in ("rows.jsonl", "key.pem", "train.py", "tokenizer_test.py", "wandb_config.json"):
        Path("used", name).write_text("{}")
    Path("secret").write_text("KEY")
    for name in ("LICENSE", "tokenizer.model"):
        Path("used", name).symlink_to("../secret")
    with warnings.catch_warnings(action="ignore"):
        assert "LICENSE links out of its folder" in succeeds("export used model")
        succeeds("export used converted " + ("--merge" if lora else "--dtype bfloat16"))
    assert files("model").keys() == files("clean").keys()
    assert not {b"KEY", b"{}"} & {*files("converted").values()}


def test_weights_may_link_into_the_hubs_cache_and_nowhere_else(project, ckpt):
    cache = Path("cache/models--me--model")
    shutil.copytree(ckpt, cache / "blobs")
    (snapshot := cache / "snapshots/commit").mkdir(parents=True)
    for name in files(ckpt):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    succeeds(f"export {snapshot} model")
    assert files(ckpt).items() < files("model").items()
    (snapshot / "model.safetensors").unlink()
    (snapshot / "model.safetensors").symlink_to(project / "rows.jsonl")
    assert "leads out of its folder" in areno(f"export {snapshot} other").output
    assert not Path("other").exists()


@pytest.mark.parametrize(
    "command",
    [
        "export out link",
        "export out link --merge",
        "export out link.gguf",
        "plugins new link --kind loss",
        "generate --ckpt out --dataset-path rows.jsonl --output link",
        "eval --ckpt out --dataset-path rows.jsonl --reward math --output link",
    ],
)
def test_nothing_is_written_through_a_dangling_link(project, command):
    succeeds(f"{RUN} --lora-rank 2")
    for name in ("link", "link.gguf"):
        Path(name).symlink_to("elsewhere")
    before = {*Path().iterdir()}
    result = areno(command)
    assert result.exit_code == 1 and "link" in result.output.splitlines()[-1]
    assert {*Path().iterdir()} == before


@pytest.mark.parametrize(
    ("dataset", "loader"),
    [("rows.jsonl?token=KEY", None), ("rows.jsonl?token=a/KEY", "load.py"), ("me:KEY@db", "l.py")],
)
def test_a_card_has_no_key_and_no_path_of_an_old_run(project, root, dataset, loader):
    shutil.copytree(root / "tests/fixtures/format_1", "old", symlinks=True)
    texts = {"reward": [f"{project}/judge.py:Judge=KEY"], "system_prompt": "KEY"}
    texts |= {"ckpt": f"{project}/old/base", "dataset_path": dataset, "dataset_loader_fn": loader}
    tiny.edit_json(Path("old/run/config.json"), **texts, given=[*texts, "lr"])
    succeeds("export old/run/step_000002 model")
    card = ModelCard.load("model/README.md")
    assert "KEY" not in card.content and project.name not in card.content
    assert "judge.py:Judge" in card.text and "| lr | 0.01 |" in card.text


def test_after_a_rollback_the_card_has_the_exported_weights_result(project, ckpt):
    write_rows("rows.jsonl", [{"prompt": "q", "response": "aaab"}] * 8)
    write_rows("held.jsonl", [{"prompt": "p", "response": "aaxy"}])
    flags = "--eval-dataset-path held.jsonl --lr 0.03 --eval-interval 2 --rollback-threshold 0"
    succeeds(
        f"train --ckpt {ckpt} --dataset-path rows.jsonl {flags} --max-steps 10 --save-path out"
    )
    metrics = [line for line in lines("out/metrics.jsonl") if "eval/loss" in line]
    best = min(metrics, key=lambda line: line["eval/loss"])
    assert metrics[-1]["train/rolled_back"]
    succeeds("export out/final model")
    assert files("model")["model.safetensors"] == (
        Path(f"out/step_{best['step']:06d}/model.safetensors").read_bytes()
    )
    card = Path("model/README.md").read_text()
    assert f"| loss | {metrics[0]['eval/loss']:.3f} | {best['eval/loss']:.3f} |" in card
    assert f"weights of step {best['step']}." in card


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_a_card_lists_each_stage_once(project, ckpt, lora):
    write_rows("said.jsonl", [{"prompt": "q", "response": "a"}] * 2)
    succeeds(f"train --ckpt {ckpt} --dataset-path said.jsonl --max-steps 1 --save-path a {lora}")
    succeeds(f"{RUN} --algo grpo --ckpt a")
    for output in ("model", "circular"):
        succeeds(f"export out {output}")
        card = ModelCard.load(f"{output}/README.md")
        assert card.data.tags == ["areno", "sft", "grpo"] and card.data.base_model is None
        _, first, second = card.text.split("## Stage")
        assert "said.jsonl" in first and "rows.jsonl" in second
        tiny.edit_json(Path("a/config.json"), ckpt="out")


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


IN_VERSION_4 = """
import json, sys, transformers
assert transformers.__version__.startswith("4.57.")
print(json.dumps(transformers.AutoTokenizer.from_pretrained(sys.argv[1]).encode(sys.argv[2])))
"""


def export_with_new_tokens(base, folder):
    write_rows(rows := folder / "rows.jsonl", [{"text": "<plan> a b"}])
    flags = f"--add-tokens <plan> --lora-rank 2 --max-steps 1 --save-path {folder}/run"
    succeeds(f"train --algo sft --ckpt {base} --dataset-path {rows} {flags}")
    succeeds(f"export {folder}/run {folder}/out --merge")
    return folder / "out"


def saved_by_version_5(folder):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.save_pretrained(tiny.save(folder, "llama", vocab_size=len(tokenizer)))
    return folder


def test_added_tokens_are_saved_in_the_terms_of_transformers_4(tmp_path):
    out = export_with_new_tokens(saved_by_version_5(tmp_path / "base"), tmp_path)
    config = json.loads((out / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in config
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert "<|im_start|>" in tokenizer.all_special_tokens
    assert tokenizer.encode("<plan>") == [len(tokenizer) - 1]


@pytest.mark.slow
def test_an_export_with_added_tokens_loads_in_transformers_4(smollm, tmp_path):
    python, text = tmp_path / "venv/bin/python", "<|im_start|>a <plan> b"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = "-m pip install -q --disable-pip-version-check transformers==4.57.*"
    subprocess.run([python, *install.split()], check=True)
    for name, base in {"real": smollm, "tiny": saved_by_version_5(tmp_path / "base")}.items():
        (tmp_path / name).mkdir()
        out = export_with_new_tokens(base, tmp_path / name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(out)
        tokens = json.loads(subprocess.check_output([python, "-c", IN_VERSION_4, out, text]))
        assert tokens == tokenizer.encode(text) and len(tokenizer) - 1 in tokens
