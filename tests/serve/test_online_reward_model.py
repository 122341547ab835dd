"""Online, a reward model scores a step's episodes together, since it takes the cache's memory."""

from pathlib import Path

import pytest
import torch
import transformers

from helpers.commands import lines
from helpers.online import trained_sessions

# The judge ends its episodes at different times, and notes the size of each of the model's batches.
JUDGE = """
import time
from areno.trainer.driver import Driver

def score_last(driver, name, rows, plain=Driver.score_last):
    with open("batches", "a") as log:
        print(len(rows), file=log)
    if any("poison" in driver.chat.decode(row) for row in rows):
        raise MemoryError
    return plain(driver, name, rows)

Driver.score_last = score_last

def reward_fn(record):
    time.sleep(0.1 * int(record.answer))
    return 0
"""
FLAGS = "--batch-size 3 --max-steps 1 --reward judge.py --reward-in-process --reward-ckpt scorer"


@pytest.fixture
def scorer(project, byte_ckpt):
    Path("judge.py").write_text(JUDGE)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(byte_ckpt, num_labels=1)
    model.save_pretrained("scorer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_ckpt)
    tokenizer.save_pretrained("scorer")

    def score(prompt, completion):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        return model(torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])).logits.item()

    return score


def play(server, texts):
    """Plays an episode for each text, and returns what each session asked and was told."""
    chats = {}
    for number, text in enumerate(texts):
        session = server.start(row={"answer": str(number)})
        reply = server.ask(session.api_key, text).json()["choices"][0]["message"]["content"]
        server.post("/rl/end_session", session.api_key).raise_for_status()
        chats[session.session_id] = text, reply
    return chats


def batches():
    return [*map(int, Path("batches").read_text().split())]


def test_a_steps_episodes_are_one_batch_and_each_gets_its_own_score(online, scorer):
    with online(FLAGS) as server:
        chats = play(server, ["a", "bb", "ccc"])
        server.ends()
    rewards = {each["session_id"]: each["reward"] for each in lines("out/samples.jsonl")}
    assert batches() == [3]
    assert rewards == pytest.approx({key: scorer(*chat) for key, chat in chats.items()}, abs=1e-4)


def test_an_episode_that_fails_the_batch_holds_up_no_other(online, scorer):
    with online(FLAGS) as server:
        first, _, *others = play(server, ["a", "poison", "b", "c"])
        server.ends()
    assert [*trained_sessions()] == [first, *others]
    assert batches()[:4] == [3, 1, 1, 1]
