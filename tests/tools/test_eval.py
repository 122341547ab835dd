"""`areno eval` scores every row of a dataset once."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
from scipy import stats

from areno.trainer import worker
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


def test_compared_models_score_as_they_do_alone_and_a_base_loads_once(command, ckpt):
    train = "run recipe.toml --max-steps 2 --lr 0.1 --reward-in-process"
    succeeds(f"{train} --lora-rank 2 --system-prompt hi --save-path a")
    succeeds(f"{train} --lora-rank 3 --lora-modules-to-save norm,lm_head --save-path b")
    succeeds(f"{train} --save-path full")
    Path("reward.py").write_text("def reward_fn(r): return sum(map(ord, r.completion)) / 100")
    command, names = f"{command} --reward-in-process --n-samples 2", ["b", "a", str(ckpt), "full"]
    with patch.object(worker, "load_model", wraps=worker.load_model) as loading:
        flags = " --compare ".join(names)
        results = json.loads(areno(f"{command} --ckpt {flags} --json --output all.jsonl").stdout)
    assert loading.call_count == 2
    means = []
    for number, name in enumerate(names):
        succeeds(f"{command} --ckpt {name} --output {number}.jsonl")
        alone = [{"ckpt": name} | each for each in lines(f"{number}.jsonl")]
        assert alone == [each for each in lines("all.jsonl") if each["ckpt"] == name]
        means.append(
            [(a["reward"] + b["reward"]) / 2 for a, b in zip(alone[::2], alone[1::2], strict=True)]
        )
    for compared, own in zip(results["compared"], means[1:], strict=True):
        expected = stats.ttest_rel(own, means[0]).confidence_interval()
        assert compared["difference_interval_95"] == pytest.approx([*expected], abs=0.01)
    assert "Paired difference from the first" in succeeds(f"{command} --compare a")
    assert areno(f"{command} --compare ./missing --output new.jsonl").exit_code
    assert not Path("new.jsonl").exists()
