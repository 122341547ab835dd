"""`areno eval` scores every row of a dataset once."""

import json
from pathlib import Path

import pytest

from areno_tools.eval import evaluation
from helpers import tiny
from helpers.commands import areno, lines, succeeds, write_rows


@pytest.fixture
def command(project, ckpt):
    return f"eval --ckpt {ckpt} --dataset-path rows.jsonl --reward reward.py --max-new-tokens 4"


def test_each_row_counts_once_whatever_the_batches(command, monkeypatch):
    monkeypatch.setattr(evaluation, "_SAMPLES_AT_ONCE", 12)
    write_rows("rows.jsonl", [{"prompt": "same", "passes": n % 5} for n in range(10)])
    Path("reward.py").write_text(
        "def reward_fn(row, texts): return [n < row['passes'] for n in range(4)]"
    )
    results = json.loads(areno(f"{command} --n-samples 4 --json --output s.jsonl").stdout)
    assert (results["rows"], results["samples"], results["rewards_mean"]) == (10, 40, 0.5)
    assert [results[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([0.5, 2 / 3, 0.8])
    samples = lines("s.jsonl")
    assert [line["row"] for line in samples] == [n for n in range(10) for _ in range(4)]
    assert len({line["completion"] for line in samples}) > 30


def test_a_run_with_an_adapter_is_evaluated_greedily_as_its_merge_is(command):
    succeeds("run recipe.toml --max-steps 3 --lora-rank 2 --system-prompt hi")
    succeeds("export out/final merged --merge")
    assert "95% interval" in succeeds(f"{command} --ckpt out --output s.jsonl")
    tokenizer, first = tiny.tokenizer(), lines("s.jsonl")[0]
    text = "<|turn|>system\nhi<|end|>\n<|turn|>user\nquestion 0<|end|>\n<|turn|>assistant\n"
    greedy = tiny.oracle_greedy(tiny.oracle("merged"), tokenizer.encode(text), 4)
    assert first["completion"] == tokenizer.decode(greedy)


def test_no_row_is_dropped_in_silence(command):
    Path("reward.py").write_text("def reward_fn(r): return None if '3' in r.prompt else 1")
    assert "1 samples got no score, and count as the worst" in succeeds(command)
    write_rows("rows.jsonl", [{"prompt": "q"}, {"prompt": "q" * 300}])
    assert "line 2: the prompt has 319 tokens" in areno(command).output
