"""Teaches `areno online` the word problems, one answer to a question, with only `openai`."""

import argparse
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

ROWS = Path(__file__).parents[1] / "word_problems/train.jsonl"


def play(admin: openai.OpenAI, row: dict) -> None:
    while True:
        try:
            session = admin.post("/rl/start_session", cast_to=object, body={})
            break
        except openai.RateLimitError:  # training is behind
            time.sleep(1)
    client = admin.with_options(api_key=session["api_key"])
    question = [{"role": "user", "content": row["prompt"]}]
    reply = client.chat.completions.create(model="any", messages=question).choices[0].message
    is_right = re.findall(r"-?\d+", reply.content)[-1:] == [str(row["answer"])]
    client.post("/rl/set_reward", cast_to=object, body={"reward": float(is_right)})
    client.post("/rl/end_session", cast_to=object, body={})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--episodes", type=int, default=640)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = [json.loads(line) for line in ROWS.read_text().splitlines()]
    admin = openai.OpenAI(base_url=args.url, api_key=args.api_key)
    with ThreadPoolExecutor(32) as pool:
        chosen = random.Random(args.seed).choices(rows, k=args.episodes)
        list(pool.map(lambda row: play(admin, row), chosen))
