"""A third party's sample source needs only `areno.plugin`."""

import json
from pathlib import Path

import pytest

from helpers.commands import areno, lines, succeeds, write_rows
from helpers.runs import RUN, tensors

PLUGIN = """
from contextlib import contextmanager
from dataclasses import replace
from areno.plugin import Example, SampleSource, TrainSequence, hookimpl, join_turns

ARENO_API_VERSION = 4

class Shortest(SampleSource):
    def generate(self, request):
        def keep(index, samples):
            samples = sorted(samples, key=lambda each: each.response.text)
            request.deliver(index, samples[: request.n_samples])

        drawn = self.context.config.source_params["times"] * request.n_samples
        return self.complete(request.examples, drawn, request.params, keep)

class Retry(SampleSource):
    makes_prompts = True

    def generate(self, request):
        chat, done = self.context.chat, {}

        def again(index, firsts):
            def end(number, seconds):
                done.setdefault(index, []).append(join_turns([firsts[number], *seconds], chat))
                if len(done[index]) == len(firsts):
                    request.deliver(index, done[index])

            texts = [f"Again, and not {each.response.text}" for each in firsts]
            examples = [firsts[0].example.with_prompt(chat.encode_prompt(text)) for text in texts]
            self.complete(examples, 1, request.params, end)

        own = [each.with_prompt(chat.encode_prompt(each.row["topic"])) for each in request.examples]
        return self.complete(own, request.n_samples, request.params, again)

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
        self.complete([example], 4, params, lambda _, samples: done.extend(samples))
        while not done:
            self.context.engine.step()
            self.poll()
        assert not self._completing
        group = [replace(each, rewards={"own": n}) for n, each in enumerate(done)]
        return self.context.score(group, {}), {"counting/count": self.count}

    def state(self):
        return {"count": self.count}

@hookimpl
def areno_sample_sources():
    return {"first": lambda: Shortest, "counting": lambda: Counting, "retry": lambda: Retry}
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


def test_each_turn_of_a_source_with_its_own_prompts_is_trained_as_it_was_sampled():
    write_rows("rows.jsonl", [{"topic": f"topic {number}"} for number in range(4)])
    Path("last.py").write_text(
        "def reward_fn(record):\n    assert len(record.messages) == 2\n"
        "    return len(set(record.final_answer))"
    )
    succeeds(f"{RUN} --max-steps 1 --sample-source retry --reward last.py")
    (line,) = lines("out/metrics.jsonl")
    assert (line["rollout/turns"], line["rollout/reward_failures"]) == (2, 0)
    assert line["train/logprob_gap_max"] == 0 and line["train/grad_norm"] > 0


def test_a_source_that_brings_its_own_samples_stops_on_a_broken_reward_and_only_trains(ckpt):
    Path("broken.py").write_text("def reward_fn(record): raise KeyError('gone')")
    flags = f"--ckpt {ckpt} --sample-source counting --reward broken.py --max-new-tokens 4"
    result = areno(f"train {flags} --algo grpo --reward-in-process --max-steps 20")
    assert result.exit_code == 1 and "got no reward" in result.output and "gone" in result.output
    assert "can only train" in areno(f"eval {flags}").output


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
