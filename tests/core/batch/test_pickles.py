"""Rollouts and rows that were stored with pickle, by commit 5c9f894, open and train."""

import pickle

from PIL import Image

import areno
from areno.api import grpo_loss_fn
from areno.checkpoint.chat import chat_of
from areno.checkpoint.source import Source


def test_pickled_image_tokens_open_and_train(root, family):
    result, row = pickle.loads((root / "tests/fixtures/image_tokens.pickle").read_bytes())
    chat = chat_of(Source(folder := family("qwen3.5", True)))
    picture = Image.new("RGB", (40, 24), (200, 30, 90))
    fresh = chat.with_images([70, chat.image_reader.placeholder, 71], [picture])
    assert result.prompt_tokens == fresh and row.draws == result.sequences[0].draws
    scores = []
    for tokens in (row.tokens, fresh + result.sequences[0].resp_tokens):
        with areno.Trainer(1, folder) as trainer:  # a new one, which has encoded no image yet
            scores += trainer.score_logprobs("actor", [tokens])
            assert trainer.train([row], grpo_loss_fn)["grad_norm"] > 0
    assert scores[0] == scores[1]
