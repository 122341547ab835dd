"""Converts a ShareGPT file into examples/data/NAME/{train,eval}.jsonl, for the sft and dpo recipes.

python examples/sharegpt.py sft glaive_toolcall_en_demo.json
python examples/sharegpt.py dpo dpo_en_demo.json

Both files are in the `data` folder of hiyouga/LLaMA-Factory.
"""

import json
import sys
from pathlib import Path

HELD_OUT = 48
# SmolLM2's template has no markup for tools, so their schemas, calls and results stay plain text.
ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def message(turn: dict[str, str]) -> dict[str, str]:
    return {"role": ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}


def convert(row: dict) -> dict:
    messages = [message(turn) for turn in row["conversations"]]
    if "chosen" in row:
        return {side: [*messages, message(row[side])] for side in ("chosen", "rejected")}
    if json.loads(row.get("tools") or "[]"):
        messages.insert(0, {"role": "system", "content": f"You can call: {row['tools']}"})
    return {"messages": messages}


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    rows = [json.dumps(convert(row)) + "\n" for row in json.loads(Path(sys.argv[2]).read_bytes())]
    folder = Path(__file__).parent / "data" / sys.argv[1]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "eval.jsonl").write_text("".join(rows[:HELD_OUT]))
    (folder / "train.jsonl").write_text("".join(rows[HELD_OUT:]))
