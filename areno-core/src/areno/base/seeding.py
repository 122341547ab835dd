"""Seeding of the global random generators, which users' losses and advantages may draw from."""

import random

import numpy
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)
