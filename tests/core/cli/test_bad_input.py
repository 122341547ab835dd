"""Bad input to a run gives one message, before any weights load."""

import json
from pathlib import Path

import pytest

from helpers.commands import areno


def write(name, text):
    return lambda: Path(name).write_text(text)


def append(name, text):
    return lambda: Path(name).write_text(Path(name).read_text() + text)


def many(row):
    return append("rows.jsonl", f"{row}\n" * 4)


def model_named(architecture):
    def prepare():
        Path("other").mkdir()
        Path("other/config.json").write_text(json.dumps({"architectures": [architecture]}))

    return prepare


@pytest.mark.parametrize(
    ("prepare", "flags", "words"),
    [
        (lambda: Path("recipe.toml").unlink(), "", "recipe recipe.toml does not exist"),
        (None, "--dataset-path row.jsonl", "does not exist. Did you mean 'rows.jsonl'?"),
        (None, "--eval-dataset-path held.jsonl", "held.jsonl does not exist"),
        (None, "--reward-fn-path none.py", "reward file none.py does not exist"),
        (None, "--reward maths", "Did you mean 'math'?"),
        (None, "--reward regex", "Write this reward as regex=PATTERN"),
        (None, "--reward regex=(", "cannot be used: missing )"),
        (None, "--reward math=3", "takes no argument"),
        (None, "--reward math*2", "[WEIGHT*]NAME"),
        (None, "--reward-in-process --reward-workers 2", "--reward-workers has no effect"),
        (None, "--tracker wand", "Did you mean 'wandb'?"),
        (None, "--prompt-key promt", "Did you mean 'prompt'?"),
        (None, "--eval-rows 10", "leaves none"),
        (None, "--chat-template reward.py", "does not show the user's message"),
        (write("reward.py", "import os; os._exit(3)"), "", "died while loading"),
        (None, "--ckpt ./none", "folder ./none does not exist"),
        (model_named("MadeUpForCausalLM"), "--ckpt other", "No model 'MadeUpForCausalLM'"),
        (None, "--algo grp", "Did you mean 'grpo'?"),
        (append("recipe.toml", "max_stpes = 3"), "", "Did you mean 'max_steps'?"),
        (append("recipe.toml", "epochs = "), "", "not valid TOML"),
        (append("recipe.toml", "epochs = true"), "", "cannot be true or false"),
        (append("recipe.toml", "[optimizer]"), "", "top level"),
        (append("recipe.toml", "epochs = 0"), "", "'epochs' in recipe.toml cannot be 0"),
        (
            write("recipe.toml", 'dataset_path = "a"\nreward_fn_path = "b"'),
            "",
            "--ckpt is required",
        ),
        (None, "--lr fast", "--lr cannot be 'fast'"),
        (None, "--min-lr 1", "min_lr"),
        (append("recipe.toml", 'algo = ""'), "", "No algorithm"),
        (many(r'{"prompt": "\ud83d"}'), "", "line 11: '\\ud83d' is half"),
        (many('{"prompt": [{"role": "user", "content": null}]}'), "", "line 11"),
        (None, "--clip-eps-high 0.1", "--clip-eps-high does not apply to gspo"),
        (None, "--world-size 6 --tp-size 4", "must divide --world-size. It can be 1, 2, 3, 6."),
        (None, "--world-size 3 --tp-size 3", "does not divide the heads"),
        (None, "--world-size 8 --tp-size 8", "It can be 1, 2, 4."),
        (None, "--rollout-devices 1", "must leave some"),
        (None, "--greedy", "drop --greedy"),
        (None, "--n-samples 1", "at least 2"),
        (None, "--eval-interval 2", "--eval-interval needs held-out rows"),
        (None, "--max-prompt-tokens 5", "Every row"),
        (None, "--save-path .", "overwrites nothing"),
        (None, "--save-path reward.py/run", "Cannot write"),
        (many("{oops}"), "", "rows.jsonl, line 11: not valid JSON"),
        (many('{"task": "?"}'), "", "line 11: no 'prompt' key"),
        (many('{"prompt": 7}'), "", "line 11: 'prompt' must be"),
        (write("rows.jsonl", "\n"), "", "has no rows"),
        (write("reward.py", "def reward_fn(:"), "", "SyntaxError"),
        (write("reward.py", "import not_installed"), "", "No module named 'not_installed'"),
        (write("reward.py", "raise SystemExit(0)"), "", "failed to load"),
        (write("reward.py", "def rewardfn(r): ..."), "", "Did you mean 'rewardfn'?"),
        (write("reward.py", "def reward_fn(a, b, c): ..."), "", "takes (a, b, c)"),
        (write("reward.py", "def reward_fn(completion, answer): ..."), "", "takes (completion,"),
        (write("reward.py", "def reward_fn(e, c): return e['gold']"), "", "KeyError: 'gold'"),
        (write("reward.py", "def reward_fn(e, c): return [1]"), "", "for 8 completions"),
        (write("reward.py", "def reward_fn(r): return 'yes'"), "", "Give a number"),
    ],
)
def test_bad_input_gives_one_message_before_any_weights_load(
    project, no_weights, prepare, flags, words
):
    if prepare:
        prepare()
    result = areno(f"run recipe.toml {flags}")
    assert result.exit_code == 1
    assert words in result.output
    assert result.output.startswith("Error: ") and "Traceback" not in result.output
    assert not Path("out").exists()
