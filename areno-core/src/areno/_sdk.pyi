"""This stub lists the names of `areno.api`. It lies here because its imports must point down."""

from areno_serve.agents.types import AgentBatch as AgentBatch
from areno_serve.agents.types import AgentItem as AgentItem
from areno_serve.agents.types import AgentTrainBatch as AgentTrainBatch
from areno_serve.agents.types import AgentTrajectory as AgentTrajectory
from areno_serve.agents.types import AgentTrajectoryTurn as AgentTrajectoryTurn
from areno_serve.agents.types import LossMaskPolicy as LossMaskPolicy
from areno_tools.original_registry import AlgorithmSpec as AlgorithmSpec
from areno_tools.original_registry import get_algorithm as get_algorithm
from areno_tools.original_registry import list_algorithms as list_algorithms
from areno_tools.original_registry import register_algorithm as register_algorithm

from .base.config import ArenoConfig as ArenoConfig
from .base.config import LoraConfig as LoraConfig
from .base.errors import ArenoError as ArenoError
from .batch.sequences import RolloutResult as RolloutResult
from .batch.sequences import RolloutSequence as RolloutSequence
from .batch.sequences import SamplingParams as SamplingParams
from .batch.sequences import TrainSequence as TrainSequence
from .rewards.record import RewardEvent as RewardEvent
from .rewards.record import RewardRecord as RewardRecord
from .trainer.prompt_batches import PromptBatch as PromptBatch
from .trainer.prompt_batches import PromptItem as PromptItem
from .trainer.session import RolloutSession as RolloutSession
from .trainer.trainer import Areno as Areno
from .trainer.trainer import BackendType as BackendType
from .trainer.trainer import DefaultBackend as DefaultBackend
from .trainer.trainer import Trainer as Trainer
