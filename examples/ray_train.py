"""Trains a recipe on Ray Train's workers: `python examples/ray_train.py RECIPE RUN_FOLDER`."""

import argparse
from pathlib import Path

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import areno


def train(config: dict) -> None:
    # Every worker calls this. The first drives the run, and a restart resumes it.
    areno.train(config["recipe"], save_path=config["run"], fsdp=True, resume=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("run", type=Path, help="It must have the same path on every node.")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    ray.init()
    TorchTrainer(
        train,
        train_loop_config={"recipe": args.recipe.absolute(), "run": args.run.absolute()},
        scaling_config=ScalingConfig(num_workers=args.workers, use_gpu=torch.cuda.is_available()),
        run_config=RunConfig(failure_config=FailureConfig(max_failures=2)),
    ).fit()
