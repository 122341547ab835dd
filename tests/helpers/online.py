"""A client of `areno online`."""

import json
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import httpx

ADMIN = "the-admin-key"


class Server:
    def __init__(self, process):
        self.process, self._http = process, httpx.Client(timeout=120, trust_env=False)
        self._lines = []
        while not (line := next(process.stdout)).startswith("Serving"):
            self._lines.append(line)
        self._url = line.split()[-1].removesuffix("/v1")
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.append(line)

    @property
    def output(self):
        return "".join(self._lines)

    def health(self):
        return self._http.get(self._url + "/health")

    def post(self, path, key, **body):
        return self._http.post(
            self._url + path, json=body, headers={"Authorization": f"Bearer {key}"}
        )

    def start(self, **body):
        while (reply := self.post("/rl/start_session", ADMIN, **body)).status_code in (429, 503):
            time.sleep(0.05)
        return SimpleNamespace(**reply.raise_for_status().json())

    def ask(self, key, text="hi", **body):
        return self.post(
            "/chat/completions", key, messages=[{"role": "user", "content": text}], **body
        )

    def play(self, reward, text="hi", **body):
        session = self.start(**body)
        for each in [text] if isinstance(text, str) else text:
            self.ask(session.api_key, each).raise_for_status()
        if reward is not None:
            self.post("/rl/set_reward", session.api_key, reward=reward).raise_for_status()
        session.left_out = (
            self.post("/rl/end_session", session.api_key).raise_for_status().json()["left_out"]
        )
        return session

    def ends(self):
        assert self.waited_for() == 0, self.output
        return self.output

    def stop(self):
        self.process.terminate()
        self.waited_for()
        return self.output

    def waited_for(self):
        code = self.process.wait(60)
        self._reader.join()
        return code


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def trained_sessions():
    """Counts each session's whole lines in samples.jsonl."""
    path = Path("out/samples.jsonl")
    samples = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
    return Counter(sample["session_id"] for sample in samples if "session_id" in sample)
