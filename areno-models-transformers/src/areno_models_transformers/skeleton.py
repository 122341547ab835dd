"""Builds a model of `transformers` that takes no memory, and reroutes its attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from areno.plugin import ArenoError

# These name two implementations of attention. `transformers` builds masks only for the second.
UNMASKED, MASKED = "areno", "areno_with_masks"
_ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@contextmanager
def attending(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Sends attention to `attend(module, q, k, v, mask, **options)`."""
    before = _ATTEND.set(attend)
    try:
        yield
    finally:
        _ATTEND.reset(before)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    return _ATTEND.get()(module, query, key, value, attention_mask, **options), None


def _mask(q_length: int, kv_length: int, mask_function: Any, device: Any, **options: Any) -> Tensor:
    """Builds a mask that remembers its rule, which can then be asked about longer sequences."""

    def rule(queries: Tensor, keys: Tensor) -> Tensor:
        first = keys.new_zeros(())
        return mask_function(first, first, queries[:, None], keys).expand(len(queries), len(keys))

    mask = rule(*(torch.arange(size, device=device) for size in (q_length, kv_length)))[None, None]
    vars(mask)["rule"] = rule
    return mask


transformers.AttentionInterface.register(UNMASKED, _attention)
transformers.AttentionInterface.register(MASKED, _attention)
transformers.AttentionMaskInterface.register(MASKED, _mask)


def use_attention(model: nn.Module, name: str) -> None:
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            config._attn_implementation_internal = name


def instantiate(config: dict[str, Any]) -> Any:
    """Returns the model with its weights on the meta device, and its constants on the CPU."""
    settings = deepcopy(config)
    kind = settings.pop("model_type", None)
    if kind not in transformers.CONFIG_MAPPING:
        raise ArenoError(f"transformers {transformers.__version__} has no model_type {kind!r}.")
    settings.pop("quantization_config", None)
    hf = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    if hf.is_encoder_decoder:
        raise ArenoError("It is an encoder-decoder model.")
    with torch.device("meta"):
        model = _class_of(hf)._from_config(hf, dtype=torch.float32, experts_implementation="eager")
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    with torch.device("cpu"):
        model.initialize_weights()  # as in `from_pretrained`, this computes the constants
    return model.eval()


def _class_of(hf: Any) -> Any:
    """A reward model is built as its language model, whose head the role then replaces."""
    mappings = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    kinds: list[Any] = [mapping[type(hf)] for mapping in mappings if type(hf) in mapping]
    name = hf.architectures[0]
    if not (named := [k for k in kinds if k.__name__ == name or "SequenceClassif" in name]):
        others = f" Its model_type goes with {kinds[0].__name__}." if kinds else ""
        raise ArenoError(f"{name} is not a causal language model of transformers.{others}")
    return named[0]


def stored_leaves(module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's own tensors that a checkpoint holds."""
    own = {**module._parameters, **module._buffers}
    constants = module._non_persistent_buffers_set
    return {name: each for name, each in own.items() if each is not None and name not in constants}


def assign(module: nn.Module, leaf: str, value: Tensor) -> None:
    setattr(module, leaf, nn.Parameter(value, False) if leaf in module._parameters else value)


def hollow_out(model: nn.Module, device: torch.device) -> None:
    """Makes every weight a view of one zero, so that the model can run and takes no memory."""
    for module in model.modules():
        for leaf, old in stored_leaves(module).items():
            assign(module, leaf, old.new_zeros((), device=device).expand(old.shape))
        for name in module._non_persistent_buffers_set & {*dict(module.named_buffers("", False))}:
            module._buffers[name] = module.get_buffer(name).to(device)


def path_of(model: nn.Module, part: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is part)
