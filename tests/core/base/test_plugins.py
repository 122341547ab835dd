"""Discovery, with real distributions on the path."""

import json
import re
import subprocess
import sys
import uuid

import pytest

from areno.api import ArenoError
from areno.base.plugins.registry import Registry, hints, installed
from areno.chat.tool_parsers import choose_parser
from areno.cli import train
from areno.run.recipe import choose_algorithm, config_types
from commands import areno

HEAD = "from areno.plugin import hookimpl, lazy\n@hookimpl\n"


def offering(hook, name, target="math:sqrt"):
    return f"{HEAD}def {hook}():\n    return {{'{name}': lazy('{target}')}}\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(distribution, source, entry_name=None):
        module = f"plugin_{uuid.uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(source.replace("THIS_MODULE", module))
        info = tmp_path / f"{distribution}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[areno]\n{entry_name or distribution} = {module}")
        monkeypatch.syspath_prepend(tmp_path)
        installed.cache_clear()

    yield install
    installed.cache_clear()


@pytest.mark.parametrize(
    "kind",
    ["algorithms", "losses", "advantages", "model_adapters", "tool_parsers", "rewards", "kernels"],
)
def test_every_hook_registers(install, kind):
    install("extra", offering(f"areno_{kind}", "root"))
    assert installed().load(kind, "root")(9) == 3
    assert "extra 1.0\n  " + kind.replace("_", " ") + ": root" in areno("plugins").output


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("ARENO_API_VERSION = 3", "built for plugin API 3, and this areno-core has 2. Upgrade"),
        ("ARENO_API_VERSION = '1.0'", "built for plugin API '1.0'"),
        ("from areno.plugin import NewThing", "It may need a newer plugin API"),
        ("raise SystemExit('needs CUDA')", "needs CUDA"),
        ("def areno_losses(): pass", "Mark each with @hookimpl"),
        (f"{HEAD}def areno_losses():\n    return {{1: 2}}", "areno_losses must return"),
        (offering("areno_loses", "mine"), "unknown hook 'areno_loses'"),
        (f"{HEAD}def areno_losses():\n    return 1 / 0", "ZeroDivisionError"),
        (offering("areno_losses", "mine", "not_installed:loss"), "not_installed"),
    ],
)
def test_a_broken_plugin_is_reported_and_spares_the_rest(install, source, words):
    install("broken", source)
    assert installed().load("losses", "grpo").divisor == "tokens"
    with pytest.raises(ArenoError, match=f"broken.*{words}"):
        installed().load("losses", "mine")
    reports = {r["distribution"]: r for r in json.loads(areno("plugins --json").output)}
    assert words in reports["broken"]["errors"][0]
    assert reports["areno-algos"]["errors"] == []
    result = areno("check")
    assert result.exit_code == 1 and "FAIL  broken" in result.output


def test_a_missing_extra_is_no_fault_and_a_broken_proxy_is(install, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    monkeypatch.delitem(sys.modules, "areno_serve.agents.clients", raising=False)
    monkeypatch.delattr("areno_serve.agents.clients", raising=False)
    with pytest.raises(ArenoError, match="pip install openai"):
        installed().load("proxies", "client")
    assert areno("check").exit_code == 0
    install("broken", offering("areno_proxies", "mine", "not_installed:Proxy"))
    assert "FAIL  broken" in areno("check").output


def test_an_extra_that_is_there_but_broken_is_a_fault(tmp_path, monkeypatch):
    (tmp_path / "openai.py").write_text("import its_own_need")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("openai", "areno_serve.agents.clients"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.delattr("areno_serve.agents.clients", raising=False)
    result = areno("check")
    assert result.exit_code == 1 and "its_own_need" in result.output


def test_duplicates_name_both_owners(install):
    install("rival", offering("areno_losses", "grpo"))
    with pytest.raises(ArenoError, match="areno-algos and rival"):
        installed().load("losses", "grpo")
    install("twin", offering("areno_rewards", "mine"), entry_name="rival")
    with pytest.raises(ArenoError, match=r"(rival and twin|twin and rival) both use"):
        installed().load("rewards", "mine")


def test_the_algorithm_in_the_docs_trains(install, root, ckpt, tmp_path):
    page = (root / "docs/plugins.md").read_text().partition("## A model family")[0]
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    install("mine", source.replace("my_plugin.algorithm", "THIS_MODULE"))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hi"}')
    (tmp_path / "reward.py").write_text("def reward_fn(record): return 1")
    command = [sys.executable, "-m", "areno", "train", "--algo=reinforce", "--baseline=3"]
    command += [f"--ckpt={ckpt}", "--dataset-path=rows.jsonl", "--reward-fn-path=reward.py"]
    subprocess.run([*command, "--max-steps=1", "--save-path=out"], cwd=tmp_path, check=True)
    # An advantage of 1 - 3, times a negative log-prob, negated.
    assert json.loads((tmp_path / "out/metrics.jsonl").read_text())["train/loss"] < 0


def test_whatever_we_ship_is_named_when_it_is_missing():
    offered = [
        (plugin.distribution, kind, name)
        for plugin in installed().plugins
        for kind, names in plugin.offers.items()
        for name in names
    ]
    assert len(offered) >= 8
    for distribution, kind, name in offered:
        with pytest.raises(ArenoError, match=f"Install {distribution}:"):
            Registry([]).load(kind, name)


def test_cores_code_names_no_model_or_algorithm(root):
    names = [*installed().names("algorithms"), "qwen", "smollm", "llama(?!3)"]
    assert hints()["default_algorithm"] in names
    pattern = re.compile(rf"\b({'|'.join(names)})\b", re.IGNORECASE)
    files = (root / "areno-core/src").rglob("*.py")
    assert [str(path) for path in files if pattern.search(path.read_text())] == []


def test_check_and_env_on_a_full_install():
    result = areno("check")
    assert result.exit_code == 0 and "OK    C++ kernels" in result.output
    assert json.loads(areno("env --json").output)["packages"]["areno-kernels"]
    assert "torch: " in areno("env").output


@pytest.mark.parametrize(
    ("command", "heavy", "shown"),
    [("--help", "pydantic", "plugins"), ("train --help", "torch", "--gspo-clip-eps")],
)
def test_help_imports_nothing_heavy(command, heavy, shown):
    line = [sys.executable, "-X", "importtime", "-m", "areno", *command.split()]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in result.stderr.splitlines()}
    assert shown in result.stdout and "click" in imported and heavy not in imported


def test_a_faulty_parser_is_passed_over(install, caplog):
    install("faulty", offering("areno_tool_parsers", "aaa", "not_installed:PARSER"))
    assert type(choose_parser('<tool_call> "arguments"')).__name__ == "Hermes"
    assert "not_installed" in caplog.text


ALGORITHM = """
from areno.plugin import Algorithm, RunConfig
class Config(RunConfig):
    {field}
class Mine(Algorithm):
    {body}
    def step(self, step): pass
"""


def algorithm(field="pass", body="config_type = Config"):
    source = ALGORITHM.format(field=field, body=body)
    return source + offering("areno_algorithms", "mine", "THIS_MODULE:Mine")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (offering("areno_algorithms", "mine"), "must subclass Algorithm"),
        (algorithm(body="config_type = dict"), "its config_type RunConfig"),
        (algorithm("directory: str = ''"), "must rename its setting 'directory'"),
    ],
)
def test_a_faulty_algorithm_stops_only_itself(install, source, words):
    install("faulty", source)
    assert {"grpo", "mine"} & config_types().keys() == {"grpo"}
    assert words in areno("train --algo mine").output and words in areno("plugins").output


def test_a_plugins_setting_leaves_a_stock_flag_as_it_is(install):
    install("mine", algorithm("clip_eps: bool = True").replace("'mine'", "'aaa'"))
    (option,) = (each for each in train._options() if each.name == "clip_eps")
    assert not option.is_flag


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--learning_rate 1", "'--lr'"),
        ("recipe.toml", "areno run recipe.toml"),
        ("--loss-params cap=3", "cap=3 is not JSON"),
    ],
)
def test_a_usual_slip_is_pointed_to_its_remedy(flags, words):
    assert words in areno(f"train {flags}").output


def test_a_plugins_settings_are_read_by_type_and_not_by_name(install, project):
    install("mine", algorithm("table: dict[str, int] = {}; floor_reward: str = ''"))
    recipe = project / "own.toml"
    recipe.write_text('ckpt="a"\ndataset_path="b"\nfloor_reward="2*low"\n[table]\nx=1')
    config = choose_algorithm(recipe, {"algo": "mine"}).config
    assert (config.table, config.floor_reward) == ({"x": 1}, "2*low")
