"""A third party's sample source needs only `areno.plugin`."""

import json
from pathlib import Path

import pytest

from helpers.commands import areno, lines, succeeds
from helpers.runs import RUN, tensors

PLUGIN = """
import json
from contextlib import contextmanager
from areno.plugin import Example, RolloutSequence, Sample, SampleSource, TrainSequence, hookimpl

ARENO_API_VERSION = 4

class Shortest(SampleSource):
    def generate(self, request):
        def keep(index, responses):
            kept = sorted(responses, key=lambda each: each.text)[: request.n_samples]
            request.deliver(index, [Sample(request.examples[index], index, each) for each in kept])

        drawn = self.context.config.source_params["times"] * request.n_samples
        prompts = [example.prompt_tokens for example in request.examples]
        return self.complete(prompts, drawn, request.params, keep)

class Counting(SampleSource):
    reads_dataset, gives_rewards = False, True

    @contextmanager
    def opened(self, folder, state):
        self.count = state.get("count", 0)
        yield

    def take(self):
        self.count += 1
        prompt = self.context.chat.encode_prompt(f"number {self.count}")
        example = Example({"prompt": f"number {self.count}"}, 0, "", [TrainSequence(tokens=prompt)])
        params, done = self.context.config.sampling_params(), []
        params = params.model_copy(update={"seed": self.count})
        cancel = self.complete([prompt], 4, params, lambda _, responses: done.extend(responses))
        while not done:
            self.context.engine.step()
            self.poll()
        cancel()
        group = [Sample(example, 0, each, rewards={"own": n}) for n, each in enumerate(done)]
        return self.context.score(group, {}), {"counting/count": self.count}

    def state(self):
        return {"count": self.count}

@hookimpl
def areno_sample_sources():
    return {"first": lambda: Shortest, "counting": lambda: Counting}
"""


@pytest.fixture(autouse=True)
def plugin(project, install):
    install("sources", PLUGIN)


def test_a_source_that_answers_the_rows_is_scored_logged_and_trained():
    succeeds(f"{RUN} --max-steps 1 --n-samples 8 --save-path plain")
    params = json.dumps({"times": 4}).replace(" ", "")
    succeeds(f"{RUN} --max-steps 1 --n-samples 2 --sample-source first --source-params {params}")
    plain, chosen = (lines(f"{run}/samples.jsonl") for run in ("plain", "out"))
    for group in range(4):
        drawn = sorted((s["completion"], s["reward"]) for s in plain if s["group"] == group)
        assert [(s["completion"], s["reward"]) for s in chosen if s["group"] == group] == drawn[:2]


def test_a_source_that_brings_its_own_samples_resumes_from_its_state(ckpt):
    train = f"train --ckpt {ckpt} --algo grpo --sample-source counting --max-new-tokens 4 --resume"
    train += " --lr 1e-2 --lr-decay-style constant"
    succeeds(f"{train} --max-steps 3 --save-path whole")
    for steps in (2, 3):
        succeeds(f"{train} --max-steps {steps} --save-path out")
    assert [line["counting/count"] for line in lines("out/metrics.jsonl")] == [1, 2, 3]
    assert [sample["reward"] for sample in lines("out/samples.jsonl")] == [0, 1, 2, 3] * 3
    assert tensors("out") == tensors("whole")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--sample-source frist", "Did you mean 'first'"),
        ("--sample-source first --agent-fn reward.py", "--agent-fn is a sample source too"),
        ("--sample-source agent", "needs the agent's file"),
        ("--sample-source online", "reads no dataset"),
        ("--source-params {}", "no effect without --sample-source"),
    ],
)
def test_a_source_that_cannot_work_is_refused(no_weights, flags, words):
    assert words in areno(f"{RUN} {flags}").output
    assert not Path("out").exists()
