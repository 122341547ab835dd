"""Runs examples/online on each seed, while another client chats throughout."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai

EXAMPLE, KEY = Path(__file__).parents[1] / "examples/online", "the-admin-key"


def learn(seed: int, flags: list[str]) -> str:
    with tempfile.TemporaryDirectory() as run:
        shared = ["--api-key", KEY, "--seed", str(seed)]
        command = [sys.executable, "-m", "areno", "online", EXAMPLE / "recipe.toml", *shared]
        command += ["--port", "0", "--save-path", run, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            url = next(line for line in server.stdout if line.startswith("Serving")).split()[-1]
            teach = [sys.executable, EXAMPLE / "client.py", "--url", url.removesuffix("/v1")]
            teacher = subprocess.Popen([*teach, *shared])
            chatter, waits = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0), []
            began, hello = time.perf_counter(), [{"role": "user", "content": "Hello!"}]
            while teacher.poll() is None:  # any error here ends the benchmark
                start = time.perf_counter()
                chatter.chat.completions.create(model="any", messages=hello, max_tokens=8)
                waits.append(time.perf_counter() - start)
                time.sleep(0.5)
            server.communicate()
        lines = [*map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())]
    scores = [f"{line['eval/rewards_mean']:.1%}" for line in lines if "eval/rewards_mean" in line]
    return (
        f"{', '.join(scores)} in {time.perf_counter() - began:.0f} s, with "
        f"{sum(line.get('train/rolled_back', 0) for line in lines)} rollbacks. "
        f"{len(waits)} chats, the longest of {max(waits):.1f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, flags = parser.parse_known_args()
    for seed in args.seeds:
        print(f"Seed {seed}: {learn(seed, flags)}", flush=True)
