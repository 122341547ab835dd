"""Conformance checks for any model adapter.

Each takes a small checkpoint's folder, and raises an `AssertionError` that says what differs.
"""

import random
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from areno.internal import (
    ArenoConfig,
    Source,
    Trainer,
    driver_of,
    export_merged,
    load_model,
    merge,
    named_views,
    whole_tensors,
)
from areno.plugin import Loss, SamplingParams, TrainSequence

_TOLERANCE = 1e-4
# This is relative to the largest gradient, because one near zero is mostly rounding error.
_FLOOR = 1e-6
_LIKELIHOOD = Loss(lambda batch: -batch.logprobs)


def _on_cpu(runtime: Mapping[str, Any] = {}, **settings: Any) -> ArenoConfig:
    """Returns a config for fp32 on the CPU, which the tolerance assumes, on any machine."""
    runtime = {"device": "cpu", "dtype": "float32", **runtime}
    return ArenoConfig.model_validate({"runtime": runtime, **settings})


def check_reference(folder: Path, reference: nn.Module | None = None) -> None:
    """Compares logits and gradients with `transformers`, with and without recomputation.

    A `reference` in its place takes ids [1, tokens], returns `.logits`, and names its parameters
    as the adapter's weight table does.
    """
    source, (tokens, *_) = Source(folder), _sequences(folder)
    reference = reference or _transformers_model(folder)
    expected = reference(torch.tensor([tokens])).logits[0]
    _likelihood(expected, tokens).backward()
    wanted = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    for recompute in (False, True):
        model = load_model(source)
        logits = model.logits(model(merge([tokens])[0], recompute=recompute))
        _compare({"logits": logits}, {"logits": expected})
        _likelihood(logits, tokens).backward()
        _compare(_gradients(model, source), wanted)


def check_forest(folder: Path) -> None:
    """Checks that sequences with shared prefixes give the same results merged as one by one."""
    source, sequences = Source(folder), _sequences(folder)
    results = []
    for batches in ([sequences], [[tokens] for tokens in sequences]):
        model = load_model(source)
        found: dict[str, Tensor] = {}
        for batch in batches:
            forest, paths = merge(batch)
            logits = model.logits(model(forest))
            own = [logits[path] for path in paths]
            torch.stack([*map(_likelihood, own, batch)]).sum().backward()
            found |= {
                f"logits of {len(tokens)}": each for tokens, each in zip(batch, own, strict=True)
            }
        results.append((found, _gradients(model, source)))
    for merged, flat in zip(*results, strict=True):
        _compare(merged, flat)


def check_decoding(folder: Path) -> None:
    """Checks decoding against full passes, with shared prefixes, two turns and a small cache."""
    model, sequences = load_model(Source(folder)), _sequences(folder)
    params = SamplingParams(max_new_tokens=12, ignore_eos=True, seed=0)
    config = _on_cpu({"kv_block_size": 4, "max_cache_tokens": 256})
    with Trainer(config.world_size, folder, custom_config=config) as trainer:
        results = trainer.rollout_token_batch(sequences, 3, params)
        again = [result.prompt_tokens + result.sequences[0].resp_tokens + [9] for result in results]
        results += trainer.rollout_token_batch(again, 1, params)
    for result in results:
        for sequence in result.sequences:
            tokens = result.prompt_tokens + sequence.resp_tokens
            with torch.no_grad():
                expected = _logprobs(model.logits(model(merge([tokens])[0])), tokens)[-12:]
            _compare({"log-probs": torch.tensor(sequence.resp_logprobs)}, {"log-probs": expected})


def check_tensor_parallel(folder: Path) -> None:
    """Checks that two ranks match one in sampling, and in an update's gradient and weights."""
    for two, one in zip(_one_update(folder, 2), _one_update(folder, 1), strict=True):
        _compare(two, one)


def check_lora(folder: Path) -> None:
    """Checks that an adapter starts at the base, trains, and merges without changing outputs."""
    tokens = _sequences(folder)[0]
    config = _on_cpu(lora={"rank": 2}, optimizer={"lr": 0.01}, seed=0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Trainer(config.world_size, folder, custom_config=config) as trainer,
    ):
        before = _scores(trainer, tokens)
        trainer.train([TrainSequence(tokens=tokens)], _LIKELIHOOD)
        export_merged(Path(trainer.save_checkpoint(Path(scratch, "a"))), Path(scratch, "merged"))
        after = _scores(trainer, tokens)
        for ours, path in ((before, folder), (after, Path(scratch, "merged"))):
            with Trainer(1, path, custom_config=_on_cpu()) as plain:
                _compare(ours, _scores(plain, tokens))
    if after["log-probs"].sum() <= before["log-probs"].sum():
        raise AssertionError("Training the adapter did not raise its row's likelihood.")


def check_export(folder: Path) -> None:
    """Checks that an export has exactly the tensors of its source, under the same names."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        Trainer(1, folder, custom_config=_on_cpu()) as trainer,
    ):
        saved = Path(trainer.save_checkpoint(Path(scratch, "saved")))
        load_model(Source(saved))
        ours, theirs = _stored(saved), _stored(folder)
        lost = [
            k for k, t in theirs.items() if k not in ours or not torch.equal(ours[k].to(t.dtype), t)
        ]
        if differing := [*lost, *(ours.keys() - theirs.keys())]:
            raise AssertionError(f"The export differs in {differing}.")


CHECKS: Mapping[str, Callable[[Path], None]] = {
    "reference": check_reference,
    "forest": check_forest,
    "decoding": check_decoding,
    "tensor_parallel": check_tensor_parallel,
    "lora": check_lora,
    "export": check_export,
}


def _sequences(folder: Path) -> list[list[int]]:
    """Returns sequences that fork at several depths, some longer than a recurrent chunk. They
    avoid the low ids, which special tokens have."""
    size, draw = load_model(Source(folder)).config.vocab_size, random.Random(0)
    trunk, *tails = (draw.choices(range(size // 2, size), k=count) for count in (90, 17, 1, 6, 11))
    return [trunk, *(trunk[:cut] + tail for cut, tail in zip((70, 70, 2, 0), tails, strict=True))]


def _one_update(folder: Path, ranks: int) -> list[dict[str, Tensor]]:
    """Returns the sampled log-probs, and the `exp_avg` and weights after one update. Here
    `exp_avg` is the gradient itself, whose rounding errors Adam's step would magnify."""
    config = _on_cpu(world_size=ranks, tp_size=ranks, optimizer={"lr": 0, "betas": (0, 0)})
    params = SamplingParams(max_new_tokens=6, ignore_eos=True, seed=0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Trainer(config.world_size, folder, custom_config=config) as trainer,
    ):
        results = trainer.rollout_token_batch(_sequences(folder), 2, params)
        rows = [
            TrainSequence.from_rollout(r.prompt_tokens, s) for r in results for s in r.sequences
        ]
        trainer.train(rows, _LIKELIHOOD)
        driver_of(trainer).save_state(
            saved := Path(trainer.save_checkpoint(Path(scratch, "saved")))
        )
        means = {k: t for k, t in whole_tensors(saved / "resume") if k.endswith("mean")}
        sampled = torch.tensor([value for row in rows for value in row.logprobs])
        return [
            {"log-probs": sampled},
            means,
            {k: t.float().clone() for k, t in _stored(saved).items()},
        ]


def _transformers_model(folder: Path) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(folder)
    kind: Any = getattr(transformers, config.architectures[0], None)
    if getattr(kind, "config_class", None) is not type(config):
        kind = transformers.AutoModelForCausalLM
    # In fp32, the reference's own rounding can exceed the tolerance where attention is sharp.
    # Only eager attention has every model's soft cap and sinks.
    eager = dict.fromkeys(("attn_implementation", "experts_implementation"), "eager")
    return kind.from_pretrained(folder, dtype=torch.float64, **eager)


def _gradients(model: nn.Module, source: Source) -> dict[str, Tensor]:
    """Returns each gradient as the checkpoint lays it out. A meta tensor marks a missing one."""
    views = named_views(model, source.adapter, lambda p: p.to("meta") if p.grad is None else p.grad)
    return {
        name: view.mT if source.adapter.locate(name).is_transposed else view
        for name, view in views.items()
        if not view.is_meta
    }


def _logprobs(logits: Tensor, tokens: list[int]) -> Tensor:
    return logits[:-1].log_softmax(1).gather(1, torch.tensor(tokens)[1:, None])[:, 0]


def _likelihood(logits: Tensor, tokens: list[int]) -> Tensor:
    return _logprobs(logits, tokens).mean()


def _scores(trainer: Trainer, tokens: list[int]) -> dict[str, Tensor]:
    return {"log-probs": torch.tensor(trainer.score_logprobs("actor", [tokens])[0])}


def _stored(folder: Path) -> dict[str, Tensor]:
    return {k: t for path in Source(folder).weight_files for k, t in load_file(path).items()}


@torch.no_grad()
def _compare(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> None:
    if unmatched := ours.keys() ^ theirs.keys():
        raise AssertionError(f"Only one side has {sorted(unmatched)}.")
    norms = {name: float(tensor.nan_to_num(0, 0, 0).norm()) for name, tensor in theirs.items()}
    floor = _FLOOR * max(norms.values())
    gaps = {
        name: float(torch.where(ours[name] == t, 0, ours[name] - t).norm())
        for name, t in theirs.items()
    }
    if wrong := {
        k: gap / (norms[k] or 1)
        for k, gap in gaps.items()
        if not gap <= _TOLERANCE * norms[k] + floor
    }:
        raise AssertionError(f"These differ, by so much of their norm: {wrong}")
