"""Flags for short runs on the files that the `machine` fixture provides."""

TWO_STEPS = "--max-steps 2 --batch-size 4 --max-rows 20"
SAMPLES = "--dataset-path train.jsonl --n-samples 4 --max-new-tokens 24"
RL = f"{TWO_STEPS} {SAMPLES} --reward reward.py --reward-in-process"
PAIRS = f"{TWO_STEPS} --dataset-path pairs.jsonl"
