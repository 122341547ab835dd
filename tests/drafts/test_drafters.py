"""What the stock drafters guess, when they are asked, and what --speculate takes."""

import gc
import random
from types import SimpleNamespace

import pytest

from areno.api import ArenoError, SamplingParams
from areno.engine.batches import bucket
from areno.engine.sequence import SequenceState
from areno.plugin import Drafter, Guess
from areno.plugins.registry import hints, installed
from areno_drafts import pacing
from areno_drafts.ngram import NgramDrafter
from helpers import tiny
from helpers.commands import areno, lines, succeeds
from helpers.trainers import opened


def ngram():
    (drafter := NgramDrafter("ngram", None, None)).load()
    return drafter


def guessed(drafter, *sequences, depth=4):
    return [[each.token for each in own] for own in drafter.guess(sequences, depth)]


def test_ngram_follows_the_longest_match_and_goes_round_a_loop():
    texts = [1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3], [8, 1, 2, 1, 2], [1, 2, 3]
    found = guessed(ngram(), *(SequenceState(0, text) for text in texts))
    assert found == [[4, 5, 6, 9], [1, 2, 1, 2], []]


def test_ngram_reads_a_sibling_that_has_ended_but_no_other_clients_reply():
    drafter = ngram()
    first, sibling, stranger = (SequenceState(0, [1, 2], client) for client in "aab")
    first.tokens += [5, 6, 7, 8]
    guessed(drafter, first, sibling, stranger)
    del first
    for each in (sibling, stranger):
        each.tokens.append(5)
    assert guessed(drafter, sibling, stranger) == [[6, 7, 8], []]
    del sibling, stranger, each
    gc.collect()
    assert not drafter._groups and not drafter._known


def speedup(monkeypatch, clients, ridge, hit_rate, confidence, token_cost=0.0):
    """Runs the pacer on a simulated machine, where `ridge` rows cost as much as the weights."""
    rng, clock = random.Random(0), SimpleNamespace(now=0.0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    pacer, plain = pacing.Pacer(is_slow=bool(token_cost)), 1 + bucket(clients) / ridge
    sequences = [SequenceState(n, [0]) for n in range(clients)]

    def guess(asked, depth):
        clock.now += token_cost * depth * (1 + len(asked) / ridge)
        return [
            [Guess(int(rng.random() > hit_rate), confidence) for _ in range(depth)] for _ in asked
        ]

    for _ in range(1500):
        drafts = pacer.propose(sequences, guess)
        rows = clients + sum(map(len, drafts.values()))
        for each in sequences:  # the model always samples 0
            each.tokens += [0] * (1 + [*drafts.get(each, ()), 1].index(1))
        clock.now += (seconds := (1 + bucket(rows) / ridge) * rng.uniform(0.85, 1.15))
        pacer.observe(
            SimpleNamespace(chunks=[], decodes=range(rows), drafted=rows - clients), seconds
        )
    return sum(len(each.tokens) - 1 for each in sequences) / clients * plain / clock.now


@pytest.mark.parametrize("token_cost", [0, 0.1, 1])
@pytest.mark.parametrize("hit_rate", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize(("clients", "ridge"), [(1, 30), (1, 0.5), (5, 4), (32, 4)])
def test_overconfident_guesses_never_cost_much(monkeypatch, clients, ridge, hit_rate, token_cost):
    assert speedup(monkeypatch, clients, ridge, hit_rate, 0.95, token_cost) > 0.97


def test_good_guesses_are_taken_even_if_they_are_modest(monkeypatch):
    assert speedup(monkeypatch, 1, 30, 0.95, 0.1) > 6
    assert speedup(monkeypatch, 1, 30, 0.75, 0.8, token_cost=0.1) > 1.7


def test_a_model_guesses_what_it_would_say(ckpt, monkeypatch):
    monkeypatch.setattr("areno_drafts.model._LEAST_CHANCE", 0)
    with opened(ckpt, dtype="float32", runtime={"speculate": str(ckpt)}) as trainer:
        drafter, oracle = trainer._driver.engine.drafter, tiny.oracle(ckpt)
        sequences = [SequenceState(0, [3, 4, 5]), SequenceState(1, [*range(4, 31)])]
        for _ in range(3):
            expected = [tiny.oracle_greedy(oracle, each.tokens, 4) for each in sequences]
            assert guessed(drafter, *sequences) == expected
            for each, own in zip(sequences, expected, strict=True):
                each.tokens += [*own[:2], 9]
        assert drafter._engine.computed_tokens < 30 + 2 * 3 * 4
        assert guessed(drafter, SequenceState(2, [3, 10**6])) == [[]]


def test_ngram_is_the_default_only_where_it_changes_no_bit(
    ckpt, family, backend, caplog, default_drafter, monkeypatch
):
    monkeypatch.setitem(hints(), "default_drafter", default_drafter)
    with opened(ckpt, dtype="float32") as trainer:
        assert isinstance(trainer._driver.engine.drafter, NgramDrafter) == (backend != "reference")
    with opened(ckpt, dtype="float32", runtime={"speculate": "none"}) as trainer:
        assert trainer._driver.engine.drafter is None
    with opened(family("qwen3.5-text"), dtype="float32", runtime={"speculate": "ngram"}) as trainer:
        assert trainer._driver.engine.drafter is None
    assert "runs without --speculate" in caplog.text


def test_a_drafter_that_cannot_work_is_refused(ckpt, byte_ckpt, family):
    for name, words in {
        byte_ckpt: "another tokenizer",
        family("qwen3.5-text"): "cannot take a token back",
        "./missing": "--speculate takes ngram, none or a model",
    }.items():
        with pytest.raises(ArenoError, match=words):
            opened(ckpt, runtime={"speculate": str(name)}).init()


def test_a_plugins_drafter_is_asked(ckpt, monkeypatch):
    asked = []

    class Fives(Drafter):
        def guess(self, sequences, depth):
            asked.append(len(sequences))
            return [[Guess(5, 0.9)] * 99 for _ in sequences]

    monkeypatch.setattr(installed(), "plugins", [*installed().plugins])
    installed().register("drafters", "fives", lambda: Fives)
    with opened(ckpt, runtime={"speculate": "fives"}) as trainer:
        trainer.rollout_token_batch([[3]], 2, SamplingParams(max_new_tokens=9, ignore_eos=True))
    assert asked[0] == 2


def test_a_run_samples_the_same_with_any_drafter_and_resumes_with_another(project, ckpt):
    run = "run recipe.toml --reward-in-process --lr-decay-steps 2 --resume"
    assert "--speculate takes" in areno(f"{run} --dry-run --speculate ./missing").output
    succeeds(f"{run} --max-steps 2 --speculate none --save-path plain")
    succeeds(f"{run} --max-steps 1 --speculate {ckpt}")
    assert areno(f"{run} --max-steps 2 --speculate ngram").exit_code == 0
    assert lines("out/samples.jsonl") == lines("plain/samples.jsonl")
