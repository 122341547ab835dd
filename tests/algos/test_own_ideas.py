"""An algorithm in one file, and --loss for the algorithms that do not sample."""

import math
import shutil
from pathlib import Path

import pytest

import areno as package
from areno_algos.group import GRPO
from helpers.commands import areno, lines, succeeds, write_rows
from helpers.runs import logs, tensors

RUN = "run recipe.toml --reward-in-process --batch-size 2"
LOSSES = """
from areno.plugin import loss

def scaled(batch, scale):
    return -scale * batch.advantages * batch.logprobs

@loss(needs_ref=True)
def anchored(batch):
    return -batch.logprobs + batch.ref_logprobs + 7
"""


@pytest.fixture
def curriculum(project, root):
    Path("ideas").mkdir()
    return f"{shutil.copy(root / 'examples/curriculum.py', 'ideas')}:Curriculum"


def test_an_algorithms_file_has_flags_and_resumes_to_the_bit(curriculum):
    line = f"{RUN} --algo {curriculum} --promote-at -1 --lr-warmup-steps 0"
    assert "--promote-at" in succeeds(f"train --algo={curriculum} --help")
    assert "--promote-at" not in succeeds("train --help")
    succeeds(f"{line} --max-steps 3 --save-path whole")
    assert [each["curriculum/open_rows"] for each in lines("whole/metrics.jsonl")] == [2, 4, 6]
    succeeds(f"{line} --max-steps 1")
    succeeds("train --resume --save-path out --max-steps 3")
    assert tensors("out") == tensors("whole") and logs("out") == logs("whole")
    other = f"{shutil.copy('ideas/curriculum.py', 'other.py')}:Curriculum"
    assert "cannot change" in areno(f"train --resume --save-path out --algo {other}").output
    shutil.copytree("out", "copy")
    assert "ask for its --algo" in areno("train --resume --save-path copy --max-steps 4").output


def test_a_recipe_finds_the_file_beside_it_and_no_page_shows_its_path(curriculum, project, ckpt):
    Path("ideas/recipe.toml").write_text(
        f'algo = "curriculum.py:Curriculum"\nckpt = "{ckpt}"\ndataset_path = "../rows.jsonl"\n'
        'reward = "../reward.py"\nmax_new_tokens = 4\nmax_steps = 1\npromote_at = 2'
    )
    succeeds(f"run {project}/ideas/recipe.toml --promote-at 3")
    (run,) = Path("runs").glob("*-Curriculum")
    succeeds(f"export {run} exported")
    card = Path("exported/README.md").read_text()
    assert "Curriculum" in card and "ideas/" not in card + (run / "report.html").read_text()


def test_a_program_gives_the_class_itself(project):
    class Filtered(GRPO):
        def gather(self, step):
            examples = step.examples + step.more_examples()
            return step.sample([each for each in examples if each.row["prompt"][-1] in "37"])

    result = package.train("recipe.toml", algo=Filtered, epochs=1, batch_size=2, shuffle=False)
    assert [each.get("rollout/generated_tokens", 0) > 0 for each in result.metrics] == [1, 1, 0]
    assert {each["row"] for each in lines("out/samples.jsonl")} == {3, 7}


def test_a_filter_may_leave_no_prompt_to_choose_from(project):
    class Strict(GRPO):
        def gather(self, step):
            return self.sample(step, step.examples * (step.number > 1))

    result = package.train("recipe.toml", algo=Strict, choose_prompts=True, max_steps=2)
    assert ["rollout/generated_tokens" in each for each in result.metrics] == [False, True]


@pytest.mark.parametrize(
    ("algo", "said"),
    [
        ("ideas/curriculum.py", "curriculum.py:CLASS"),
        ("ideas/curriculum.py:Curiculum", "Did you mean 'Curriculum'"),
        ("ideas/curriculum.py:fmean", "must subclass Algorithm"),
        ("orpo", "--loss orpo"),
        ("absent.py:Idea", "does not exist"),
    ],
)
def test_a_bad_file_is_explained(curriculum, algo, said):
    assert said in areno(f"{RUN} --algo {algo}").output


@pytest.fixture
def offline(project, ckpt):
    Path("losses.py").write_text(LOSSES)
    sides = {"chosen": "yes, it is", "rejected": "no", "response": "yes"}
    write_rows("rows.jsonl", [{"prompt": f"question {n}", **sides} for n in range(4)])
    rows = "--dataset-path rows.jsonl --eval-dataset-path rows.jsonl"
    return f"train --ckpt {ckpt} {rows} --max-steps 2 --lr 1e-3"


def test_sft_takes_a_loss(offline):
    losses = "sft", 'losses.py:scaled --loss-params {"scale":3}', "losses.py:anchored"
    for number, loss in enumerate(losses):
        succeeds(f"{offline} --algo sft --save-path run{number} --loss {loss}")
    plain, scaled, anchored = (lines(f"run{n}/metrics.jsonl")[1]["train/loss"] for n in range(3))
    assert (scaled, anchored) == pytest.approx((3 * plain, 7))


@pytest.mark.parametrize("loss", ["ipo --dpo-beta 0.25", "simpo", "orpo --lora-rank 4"])
def test_dpo_trains_and_evaluates_with_another_loss(offline, loss):
    succeeds(f"{offline} --algo dpo --save-path out --loss {loss}")
    before, first, last = lines("out/metrics.jsonl")
    assert before["eval/loss"] == pytest.approx(first["train/loss"], rel=1e-4)
    assert last["eval/loss"] < before["eval/loss"] != pytest.approx(math.log(2))
    assert (before["eval/loss"] == 4) == loss.startswith("ipo")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--algo sft --loss simpo", "reads pairs"),
        ('--algo dpo --loss ipo --loss-params {"beta":0}', "a beta above 0"),
        ("--algo dpo --loss sft", 'divisor="pairs"'),
        ("--algo dpo --loss orpo --label-smoothing 0.1", "label_smoothing"),
        ('--algo dpo --loss-params {"beta":1}', "without --loss"),
        ('--algo dpo --loss ipo --dpo-beta 1 --loss-params {"beta":1}', "Keep one"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(offline, flags, said):
    refusal = areno(f"{offline} {flags}")
    assert refusal.exit_code and said in refusal.output
