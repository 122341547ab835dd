"""An episode's turns become one training sequence, however they branch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import areno
from areno.api import (
    RolloutSequence,
    gspo_loss_fn,
)
from areno.batch.sequences import Draw
from areno_serve.agents.episode import Turn, as_row
from helpers import tiny


def turn_of(prompt, reply):
    response = RolloutSequence(
        resp_tokens=reply, resp_logprobs=[-1.0] * len(reply), draws=[Draw()] * len(reply)
    )
    return Turn(prompt, response, [False] * len(reply), [], {}, [])


TOKENS = st.lists(st.integers(3, 5), min_size=1, max_size=3)


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 9), TOKENS, TOKENS), min_size=1, max_size=5
    )
)
def test_any_tree_of_turns_is_one_sequence_with_each_token_in_its_context(tree_scorer, moves):
    trainer, oracle = tree_scorer
    histories, turns = [[]], []
    for back, cut, given_, reply in moves:
        history = histories[-1 - back % 3 % len(histories)]
        turns.append(turn_of(history[: len(history) - cut % 2 * cut] + given_, reply))
        histories.append(turns[-1].prompt_tokens + reply)
    row = as_row(turns)
    (scores,) = trainer.score_logprobs("actor", [row])
    own = (
        tiny.oracle_logprobs(oracle, history)[-len(t.response.draws) :]
        for t, history in zip(turns, histories[1:], strict=True)
    )
    assert [scores[index] for index in row.trained_indices()] == pytest.approx(
        torch.cat([*own]).tolist(), abs=1e-4
    )


@pytest.fixture(scope="module")
def tree_scorer(ckpt):
    with areno.Trainer(1, ckpt) as trainer:
        yield trainer, tiny.oracle(ckpt)


def test_a_forked_episode_counts_once_in_a_sequence_loss(ckpt):
    forked, other = as_row([turn_of([3], [4]), turn_of([5], [6, 7])]), as_row([turn_of([3], [8])])
    forked.advantages, other.advantages = [1.0] * 5, [-1.0] * 2
    forked.logprobs = other.logprobs = []
    with areno.Trainer(1, ckpt) as trainer:
        assert trainer.train([forked, other], gspo_loss_fn)["loss"] == pytest.approx(0, abs=1e-6)
