from .base.config import OptimizerConfig as OptimizerConfig
from .base.config import RuntimeConfig as RuntimeConfig
from .run.train import train as train
from .trainer.trainer import Trainer as Trainer
