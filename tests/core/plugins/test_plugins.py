"""Plugins are discovered from real distributions on the path, and fail alone."""

import json
import sys
from importlib import import_module

import pytest

from areno.api import ArenoError
from areno.chat.tool_parsers import choose_parser
from areno.plugins.registry import Registry, installed
from helpers.commands import areno
from helpers.plugins import HEAD, offering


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
        ("ARENO_API_VERSION = 5", "built for plugin API 5, and this areno-core has 4. Upgrade"),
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


def test_a_missing_extra_is_no_fault_and_a_broken_source_is(install, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    monkeypatch.delitem(sys.modules, "areno_serve.agents.clients", raising=False)
    monkeypatch.delattr("areno_serve.agents.clients", raising=False)
    with pytest.raises(ArenoError, match="pip install openai"):
        import_module("areno_serve.agents.clients")
    assert areno("check").exit_code == 0
    install("broken", offering("areno_sample_sources", "mine", "not_installed:Source"))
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
    install("first", offering("areno_losses", "grpo"))
    with pytest.raises(ArenoError, match="areno-algos and first"):
        installed().load("losses", "grpo")
    install("second", offering("areno_rewards", "mine"), entry_name="first")
    with pytest.raises(ArenoError, match=r"(first and second|second and first) both use"):
        installed().load("rewards", "mine")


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


def test_a_faulty_parser_is_passed_over(install, caplog):
    install("faulty", offering("areno_tool_parsers", "aaa", "not_installed:PARSER"))
    assert type(choose_parser('<tool_call> "arguments"')).__name__ == "Hermes"
    assert "not_installed" in caplog.text
