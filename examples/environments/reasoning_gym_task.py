"""Sums from reasoning-gym, which makes the rows and scores the answers."""

import re

import reasoning_gym

SUMS = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}


def load_training_dataset(name, **_):
    rows = reasoning_gym.create_dataset(name, size=512, seed=0, **SUMS)
    return list({row["question"]: row for row in rows}.values())  # so none is also held out


def run_episode(example, client):
    question = [{"role": "user", "content": example["question"]}]
    reply = client.chat.completions.create(model="any", messages=question).choices[0].message
    numbers = re.findall(r"-?\d+", reply.content)
    score = reasoning_gym.get_score_answer_fn(example["metadata"]["source_dataset"])
    return float(score(numbers[-1] if numbers else None, example) == 1)
