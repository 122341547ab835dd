"""Divides a rank's memory between the model, the cache and the activations."""

import math
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor, nn

from areno.base.config import ArenoConfig, PlannedGpus
from areno.base.errors import ArenoError
from areno.distributed.launcher import Launcher
from areno.hardware.device import Placement
from areno.hardware.gpu_memory import free_bytes
from areno.hardware.memory import available_bytes
from areno.learner.forward import LOGITS_PER_CHUNK
from areno.learner.limits import CPU_TOKENS, GPU_TOKENS, MicroBatchLimits
from areno.nn.activation_cache import cached_bytes_per_token, is_exact
from areno.nn.cache import Kind, bytes_in_a_slot, mixers
from areno.nn.model import Model
from areno.nn.storage import shardable_matrices
from areno.trainer.activation_memory import offloaded_bytes_per_token, saved_bytes_per_token

_FLOAT = 4
_LOGITS_BYTES = 2 * _FLOAT * LOGITS_PER_CHUNK
# Below this many tokens a micro-batch, reading the weights costs more than recomputing activations.
_SMALLEST_BUDGET = 256
# Cap on saved activations when matmul outputs are reused from the rollout. Lower if quantized.
_MAX_SAVED_BYTES_WITH_CACHE, _MAX_SAVED_BYTES_QUANTIZED = 1 << 29, 1 << 27
_SHORT_ROW = 1024
_USABLE = 0.9  # the rest of the spare memory is for the allocator's waste
# Past a few ranks, a CPU's memory goes to the processes themselves.
_FEW_RANKS, _PROCESS_BYTES = 8, 1 << 28
# Under context parallelism, each rank gathers all of the last layer's output, and its gradient.
_JOINED_COPIES = 3
_STATES_PER_SEQUENCE = 3
# Long prompts are prefilled in chunks, so that running requests keep moving.
_CPU_PASS, _GPU_PASS = 512, 8192
_LARGEST_IMAGE = 4096  # tokens; an image is never split, so a pass may overrun by this much
# A GPU keeps this many bytes for a pass's activations, the sampler and CUDA graphs.
_GPU_WORKSPACE = 4 << 30


class DoesNotFit(ArenoError):
    """A model needs more memory than there is. `with_remedies` adds what to do."""


@dataclass(frozen=True)
class MemoryPlan:
    cache_pages: int
    cache_tokens: int
    pass_tokens: int
    limits: MicroBatchLimits
    training_bytes: int
    sampling_bytes: int  # what a rank holds beside its cache
    available_bytes: int
    checkpoint_bytes: int
    cache_bytes_per_token: int
    # The fields below matter only for models with sliding windows or recurrent layers.
    max_running_seqs: int | None
    window: int
    window_pages: int
    state_slots: int
    kept_tokens: int  # the capacity of the activation cache
    saved_bytes_per_token: tuple[int, int, int]  # when plain, recomputed, and also offloaded
    activation_cache_bytes_per_token: int
    # In tokens, with every saving that the settings allow, and with all of the spare memory.
    longest_row: int

    def least_bytes(self, samples: bool = False) -> int:
        """Returns the memory with which short rows can be trained, and sampled if it `samples`."""
        each = self.saved_bytes_per_token[2] + self.cache_bytes_per_token
        held = max(self.training_bytes, samples * self.sampling_bytes)
        return held + _LOGITS_BYTES + _SHORT_ROW * each

    def working_bytes(self, sampled_tokens: int, trained_tokens: int, longest_row: int) -> int:
        """Predicts a step's peak memory beyond the models', from its counts of forest tokens."""
        held = min(trained_tokens, max(self.limits.budget(), longest_row))
        is_cached = 0 < sampled_tokens <= self.kept_tokens
        savings = self.limits.recomputes(held, is_cached) * (1 + (held > self.limits.offload_above))
        activations = held * self.saved_bytes_per_token[savings]
        cache = min(sampled_tokens, self.cache_tokens) * self.cache_bytes_per_token
        reused = min(sampled_tokens, self.kept_tokens) * self.activation_cache_bytes_per_token
        return reused + cache + activations + _LOGITS_BYTES // 2

    @property
    def training_fits(self) -> bool:
        return self.training_bytes <= self.available_bytes

    def check_training_fits(self) -> None:
        if not self.training_fits:
            raise DoesNotFit(
                f"Training this model takes {self.training_bytes / 1e9:.1f} GB for weights, "
                f"gradients and AdamW, and {self.available_bytes / 1e9:.1f} GB is available."
            )

    def check_sampling_fits(self) -> None:
        if self.sampling_bytes >= self.available_bytes:
            raise DoesNotFit(
                f"Generation gathers the weights, and a rank then holds "
                f"{self.sampling_bytes / 1e9:.1f} GB of the {self.available_bytes / 1e9:.1f} GB "
                "available."
            )


def bytes_for_a_rank(config: ArenoConfig) -> int:
    if isinstance(config.runtime, PlannedGpus):
        return config.runtime.gpu_bytes
    placement, ranks = Placement.of(config.runtime), Launcher.local_ranks(config.world_size)
    if not placement.on_gpu:
        if (each := available_bytes() // ranks) < _PROCESS_BYTES and ranks > _FEW_RANKS:
            raise ArenoError(f"The memory here cannot hold {ranks} processes. Lower --world-size.")
        return each
    if ranks > (gpus := torch.get_device_module(placement.device).device_count()):
        raise ArenoError(
            f"{ranks} ranks need a GPU each, and this machine has {gpus}. Lower --world-size, or "
            "give --device cpu."
        )
    return free_bytes(placement.device)


def _state_bytes(parameter: Tensor, config: ArenoConfig) -> int:
    """Returns AdamW's bytes for each value: two moments, and an fp32 master if one is needed."""
    master = _FLOAT * (parameter.itemsize < _FLOAT)
    return master + 2 * (1 if config.optimizer.adam_8bit else _FLOAT)


def _units(model: Model, config: ArenoConfig) -> list[list[nn.Parameter]]:
    """Returns FSDP's units. Under LoRA they are frozen, and what trains stays whole."""
    units = shardable_matrices(model) if config.shards_weights else [[]]
    return [[p for p in unit if not (config.lora and p.requires_grad)] for unit in units]


def _padded(matrix: Tensor, config: ArenoConfig) -> int:
    """Counts a matrix's values once FSDP has made its rows, or its experts, divide among ranks."""
    return -(-len(matrix) // config.copies) * config.copies * matrix.shape[1:].numel()


def resident_bytes(model: Model, config: ArenoConfig, trains: bool = True) -> int:
    """Returns the bytes of a rank's weights and, if it `trains`, of its gradients and its shard of
    AdamW's state. Under FSDP, that includes the layers that are gathered at any one time."""
    is_away = model.placement.on_gpu and config.optimizer.state_offload == "cpu"
    outer, *layers = units = _units(model, config)
    sharded, total = {matrix for unit in units for matrix in unit}, 0.0
    copied = model.integer_head.parameters() if model.integer_head is not None else ()
    for p in (*model.parameters(), *copied):
        learns, state = trains and p.requires_grad, 0 if is_away else _state_bytes(p, config)
        if p not in sharded:
            total += p.nbytes + learns * p.numel() * (_FLOAT + state / config.copies)
        elif p.requires_grad:  # its shard is its master
            moments = 0 if is_away else _state_bytes(p, config) - _FLOAT * (p.itemsize < _FLOAT)
            total += _padded(p, config) * (_FLOAT + learns * (_FLOAT + moments)) / config.copies
        else:
            total += _padded(p, config) * p.itemsize / config.copies

    def gathered(unit: list[nn.Parameter]) -> int:
        return sum(
            _padded(p, config) * (p.itemsize + _FLOAT * (trains and p.requires_grad)) for p in unit
        )

    # A layer's neighbour is on its way in, and each passes through a buffer.
    return int(total) + gathered(outer) + 2 * max(map(gathered, layers), default=0)


def _shares(spare: int, on_gpu: bool) -> tuple[int, int]:
    """Divides `spare` bytes into the cache's share and the training activations' share."""
    if on_gpu:  # the cache and the activations take turns in the same memory
        return spare - min(spare // 3, _GPU_WORKSPACE + spare // 20), spare * 3 // 4
    # Each gets half, because the allocator may keep the activations' memory through a rollout.
    return spare // 2, spare // 2


def _can_cache_activations(model: Model, config: ArenoConfig) -> bool:
    """Returns whether a rank trains on what it samples, with the same bits in both."""
    saves_memory = config.runtime.activation_checkpointing or config.fsdp or config.cp_size > 1
    return config.trains and not config.rollout_devices and not saves_memory and is_exact(model)


def plan_memory(model: Model, config: ArenoConfig, available_bytes: int) -> MemoryPlan:
    """Divides `available_bytes`, measured before loading. `model` may be on the meta device."""
    weights = resident_bytes(model, config, trains=False)
    dtype, on_gpu = model.placement.activation_dtype, model.placement.on_gpu
    if weights > available_bytes:
        raise DoesNotFit(
            f"This model's weights take {weights / 1e9:.1f} GB, and {available_bytes / 1e9:.1f} GB "
            "is available."
        )
    runtime, training = config.runtime, resident_bytes(model, config)
    resident = training if training <= available_bytes else weights
    sampling = resident
    if config.shards_weights:  # generation needs whole weights, beside any shards on its ranks
        sampling = sum(parameter.nbytes for parameter in model.parameters())
        if not config.rollout_devices:
            sharded = (matrix for unit in _units(model, config) for matrix in unit)
            sampling += resident + sum(_padded(p, config) * p.itemsize - p.nbytes for p in sharded)
    share = _shares(max(0, available_bytes - sampling), on_gpu)[0]
    activations = _shares(available_bytes - resident, on_gpu)[1]
    pass_tokens = _GPU_PASS if on_gpu else _CPU_PASS

    per_cached, per_recent, per_state = (bytes_in_a_slot(model, k, dtype) for k in get_args(Kind))
    per_state = per_state or sum(m.is_recurrent for m in mixers(model))  # empty states need slots
    window = max((mixer.window or 0 for mixer in mixers(model)), default=0)
    # A sequence needs its live state, its saved states and its window. These get at most half.
    page = runtime.kv_block_size
    window_pages = -(-window // page) + 2 if window else 0
    per_sequence = _STATES_PER_SEQUENCE * per_state + window_pages * page * per_recent
    seats = -(-config.max_running_prompts // config.sampling_replicas)
    max_running_seqs = max(1, min(seats, share // 2 // per_sequence)) if per_sequence else None
    rest = max(share - (max_running_seqs or 0) * per_sequence, share // 2)
    cache_tokens = runtime.max_cache_tokens or rest // max(per_cached, _FLOAT)
    if cache_tokens * per_cached > available_bytes:
        raise ArenoError(
            f"A cache of {cache_tokens:,} tokens takes {cache_tokens * per_cached / 1e9:.1f} GB, "
            f"and {available_bytes / 1e9:.1f} GB is available. Lower --max-cache-tokens."
        )
    window_pages = window_pages and (max_running_seqs or 0) * window_pages + -(
        -(pass_tokens + _LARGEST_IMAGE) // page
    )

    ranks = config.cp_size  # each holds the activations of its own share of a forest's tokens
    joined = (ranks > 1) * _JOINED_COPIES * model.config.hidden_size * dtype.itemsize
    plain, recomputed = (
        saved_bytes_per_token(model, again) // ranks + joined for again in (False, True)
    )
    room = max(0, activations - _LOGITS_BYTES)
    checkpointing = runtime.activation_checkpointing
    recompute_above = {None: room // plain, True: 0, False: math.inf}[checkpointing]
    # Recomputing is the lesser cost only where micro-batches would otherwise be tiny.
    recomputes = room // plain < _SMALLEST_BUDGET if checkpointing is None else checkpointing
    fitting = room // (recomputed if recomputes else plain)
    max_tokens = runtime.micro_batch_tokens or max(fitting, _SMALLEST_BUDGET // 4)
    fill = runtime.micro_batch_tokens is not None
    efficient = ranks * (GPU_TOKENS if on_gpu else CPU_TOKENS)
    with_cache = _MAX_SAVED_BYTES_QUANTIZED if model.weight_format else _MAX_SAVED_BYTES_WITH_CACHE
    # A scan is not cheap to run again, so a hybrid does that only where memory comes first.
    is_cheap = model.weight_format or not per_state
    cached_above = with_cache // plain if checkpointing is None and is_cheap else math.inf
    limits = MicroBatchLimits(max_tokens, recompute_above, fill, efficient, cached_above)
    offloaded = offloaded_bytes_per_token(model) // ranks + joined if on_gpu else recomputed
    leanest = plain if checkpointing is False else offloaded
    # A longer row is skipped, so this is no share: it is where the predicted peak would not fit.
    longest_row = int(max(0, available_bytes - resident - _LOGITS_BYTES) * _USABLE) // leanest
    if on_gpu and checkpointing is not False:
        # A trunk holds its keys and values, and their gradients in fp32.
        states = (per_cached + per_recent) * (1 + _FLOAT // dtype.itemsize) // ranks
        limits = replace(
            limits,
            offload_above=room // (recomputed + states),
            longest_trunk=room // (offloaded + states),
            longest_pass=room // leanest,
        )
    # The activation cache gets what two micro-batches leave, or else up to a third of the room.
    per_activation, batch = cached_bytes_per_token(model), limits.budget() * plain
    spare = max(0, room - 2 * batch, min(room // 3, room - batch))
    spare = spare if _can_cache_activations(model, config) else 0
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    saved = sum(p.nbytes + p.numel() * _state_bytes(p, config) for p in trained)
    return MemoryPlan(
        cache_pages=-(-cache_tokens // page),
        cache_tokens=cache_tokens,
        pass_tokens=pass_tokens,
        limits=limits,
        training_bytes=training,
        sampling_bytes=sampling,
        available_bytes=available_bytes,
        checkpoint_bytes=config.tp_size * saved,
        cache_bytes_per_token=per_cached,
        max_running_seqs=max_running_seqs,
        window=window,
        window_pages=window_pages,
        state_slots=_STATES_PER_SEQUENCE * (max_running_seqs or 0) * bool(per_state),
        kept_tokens=min(cache_tokens, spare // per_activation),
        saved_bytes_per_token=(plain, recomputed, offloaded),
        activation_cache_bytes_per_token=per_activation,
        longest_row=longest_row,
    )
