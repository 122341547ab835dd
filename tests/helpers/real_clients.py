"""Runs real clients through a tool loop, each with only a server's address and key.

A client runs in a clean environment and a folder of its own, where `word.txt` has a word that the
model can learn only from a tool's result. Agents' processes import this, so it has no torch.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from importlib.util import find_spec
from pathlib import Path

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DO_NOT_TRACK": "1",
}
_CODEX_CONFIG = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
"""
_CODEX_PROVIDER = """
model_provider = "areno"
[model_providers.areno]
name = "AReno"
base_url = "{url}"
env_key = "OPENAI_API_KEY"
"""

_READ_WORD = [("read_word", {})]
_CAT = {"cmd": "cat word.txt", "login": False}
_PATCH = "*** Begin Patch\n*** Add File: new.txt\n+patched\n*** End Patch\n"
_CODE_MODE = [
    ("clock.sleep", {"duration_ms": 1}),
    ("exec", {"input": f"text(await tools.exec_command({json.dumps(_CAT)}))"}),
]
# Each client's package, and the calls that the scripted model makes before it answers.
CLIENTS = {
    "agents": ("agents", _READ_WORD),
    "langchain-chat": ("langchain", _READ_WORD),
    "langchain-responses": ("langchain", _READ_WORD),
    "langchain-anthropic": ("langchain_anthropic", _READ_WORD),
    "litellm-openai": ("litellm", _READ_WORD),
    "litellm-anthropic": ("litellm", _READ_WORD),
    "codex": ("codex_cli_bin", _CODE_MODE),
    "codex-base-url": ("codex_cli_bin", _CODE_MODE),
    "codex-other-model": ("codex_cli_bin", [("exec_command", _CAT)]),
    "codex-tool-search": (
        "codex_cli_bin",
        [
            ("tool_search", {"query": "close agent"}),
            ("multi_agent_v1.close_agent", {"target": "none"}),
            ("apply_patch", {"input": _PATCH}),
            ("exec_command", _CAT | {"cmd": "cat new.txt && cat word.txt"}),
        ],
    ),
    "codex-sub-agent": (
        "codex_cli_bin",
        [
            (
                "collaboration.spawn_agent",
                {"task_name": "a", "message": "Hi", "fork_turns": "none"},
            ),
            ("collaboration.wait_agent", {}),
            _CODE_MODE[1],
        ],
    ),
    "claude": ("claude_agent_sdk", [("Bash", {"command": "cat word.txt"})]),
    "claude-tool-search": (
        "claude_agent_sdk",
        [
            ("ToolSearch", {"query": "select:CronList"}),
            ("CronList", {}),
            ("Bash", {"command": "cat word.txt"}),
        ],
    ),
}


def is_installed(name):
    return find_spec(CLIENTS[name][0]) is not None


def tool_loop(name, url, key, codex_settings="", **variables):
    """Runs a client against `url`, which ends in /v1, and raises unless it reports the word."""
    word, url = uuid.uuid4().hex[:8], str(url).rstrip("/")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "word.txt").write_text(f"The word is {word}.\n")
        environment = NO_TELEMETRY | variables | {"HOME": home, "PATH": os.defpath}
        environment |= {"OPENAI_BASE_URL": url, "ANTHROPIC_BASE_URL": url.removesuffix("/v1")}
        environment |= dict.fromkeys(("OPENAI_API_KEY", "CODEX_API_KEY", "ANTHROPIC_API_KEY"), key)
        command = [*_command(name, url, Path(home), codex_settings), f"Follow the plan {name}."]
        options = {"cwd": home, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(command, env=environment, timeout=280, **options)
    report = f"{name} exited with {done.returncode}:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    assert done.returncode == 0 and done.stdout.endswith(f"I found {word}.\n"), report
    assert "Reconnecting" not in done.stderr, report


def _command(name, url, home, codex_settings):
    package = Path(find_spec(CLIENTS[name][0]).origin).parent
    if name.startswith("claude"):
        return [package / "_bundled/claude", "--print"]
    if not name.startswith("codex"):
        return [sys.executable, Path(__file__).with_name("library_clients.py"), name]
    address = 'openai_base_url = "{url}"' if name == "codex-base-url" else _CODEX_PROVIDER
    (home / ".codex").mkdir()
    config = f"{_CODEX_CONFIG}{address.format(url=url)}\n{codex_settings}"
    (home / ".codex/config.toml").write_text(config)
    # Codex chooses its tools by the model's name.
    model = {"codex-other-model": "tiny", "codex-tool-search": "gpt-5.5"}.get(name)
    flags = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
    return [package / "bin/codex", "exec", *flags, *(["--model", model] if model else [])]


def online_episode(name, url, key):
    def post(route, key, **body):
        headers = {"Authorization": f"Bearer {key}"}
        request = urllib.request.Request(f"{url}/rl/{route}", json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    session_key = post("start_session", key)["api_key"]
    tool_loop(name, url, session_key)
    post("set_reward", session_key, reward=len(name))
    ended = post("end_session", session_key)
    assert (ended["interaction_count"], ended["left_out"]) == (len(CLIENTS[name][1]) + 1, None)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
