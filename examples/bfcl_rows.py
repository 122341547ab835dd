"""Turns BFCL's simple calls into sft.jsonl, rl.jsonl and held_out.jsonl, in the working folder.

Its one argument is the folder that has BFCL_v4_simple_python.json and possible_answer/.
"""

import json
import random
import sys
from pathlib import Path

NAME = "BFCL_v4_simple_python.json"


def one_of(accepted):
    """BFCL lists each argument's accepted values. An empty text means that it may be left out."""
    if isinstance(accepted, dict):
        return {key: one_of(values[0]) for key, values in accepted.items() if "" not in values}
    return [*map(one_of, accepted)] if isinstance(accepted, list) else accepted


def row_of(question, answer):
    ((name, accepted),) = answer["ground_truth"][0].items()
    call = {"type": "function", "function": {"name": name, "arguments": one_of(accepted)}}
    return {
        "prompt": question["question"][0],
        "tools": [{"type": "function", "function": each} for each in question["function"]],
        "response": [{"role": "assistant", "tool_calls": [call]}],
        "answer": answer["ground_truth"],
    }


if __name__ == "__main__":
    files = Path(sys.argv[1], NAME), Path(sys.argv[1], "possible_answer", NAME)
    rows = [*map(row_of, *(map(json.loads, file.read_bytes().splitlines()) for file in files))]
    random.Random(0).shuffle(rows)
    held, half = len(rows) // 5, len(rows) // 2
    for name, part in {"held_out": rows[:held], "rl": rows[held:half], "sft": rows[half:]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
