"""What training needs besides the actor's weights: optimizers, and the other trained roles."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from areno.errors import ArenoError
from areno.learner.learner import Learner


def save_state(learners: Mapping[str, Learner], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for role, learner in learners.items():
        facts = {"updates": learner.optimizer.steps, "max_tokens": learner.limits.max_tokens}
        path = folder / f"{role}.safetensors"
        try:
            save_file(_tensors(role, learner), path, {"areno": json.dumps(facts)})
        except SafetensorError as error:  # it wraps what the disk said
            raise OSError(f"Cannot write {path}: {error}") from error


def load_state(learners: Mapping[str, Learner], folder: Path) -> None:
    for role, learner in learners.items():
        path = folder / f"{role}.safetensors"
        try:
            with safe_open(path, "pt") as file:
                facts = json.loads(file.metadata()["areno"])
                for name, tensor in _tensors(role, learner).items():
                    tensor.copy_(file.get_tensor(name).view_as(tensor))
        except (SafetensorError, OSError, RuntimeError) as error:
            raise ArenoError(f"{path} does not fit these settings: {error}") from error
        learner.optimizer.steps = facts["updates"]
        # The cut into micro-batches sets the order of the sums, and so the last bits.
        learner.limits = learner.limits.with_recorded_budget(facts["max_tokens"])


def _tensors(role: str, learner: Learner) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, parameter in learner.model.named_parameters():
        if moments := learner.optimizer.moments.get(parameter):
            tensors |= {f"{name}.{part}": tensor for part, tensor in moments.tensors().items()}
            if role != "actor":  # the actor's weights are the checkpoint itself
                tensors[name] = parameter.detach()
    return tensors
