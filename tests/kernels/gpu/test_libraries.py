"""The adapters to flash-linear-attention and flash-attn match core's reference ops."""

import builtins
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from areno import ops
from areno.batch.forest import merge
from helpers.gpu_kernels import DEVICE, KERNELS, agree, assert_near, paged, ragged_forest

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.fixture(autouse=True)
def fresh():
    from areno_kernels.gpu import optional

    torch.manual_seed(0)
    optional.find.cache_clear()
    yield
    optional.find.cache_clear()
    optional.fall_back.cache_clear()


@pytest.fixture
def fla(monkeypatch):
    """With no GPU, its autotuner has nothing to time. The interpreter counts loops in Python's
    ints, and gives a mask that was joined with a scalar the scalar's type."""
    if DEVICE == "cuda":
        pytest.importorskip("fla")
        return
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def masked_load(self, pointers, mask, *others):
        return load(self, pointers, replace(mask, data=mask.data.astype(bool)), *others)

    def first_config(self, *arguments, **options):
        return self.fn.run(*arguments, **options, **self.configs[0].all_kwargs())

    class Counter(int):
        def to(self, _):
            return self

    pytest.importorskip("fla.ops.kda")
    for tuner in (Autotuner, *Autotuner.__subclasses__()):
        monkeypatch.setattr(tuner, "run", first_config)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", masked_load)
    module = sys.modules["fla.ops.common.chunk_delta_h"]
    monkeypatch.setattr(module, "range", lambda *a: map(Counter, builtins.range(*a)), raising=False)


def delta_inputs(decays):
    q, k = torch.nn.functional.normalize(torch.randn(2, 2, 1, 70, 32), dim=-1)
    gates = -0.3 * torch.rand(2, 1, 70, decays), torch.rand(2, 1, 70, 1)
    for gate in gates:
        gate[1, :, 50:] = 0  # padding
    return q, k, torch.randn(2, 1, 70, 16), *gates, torch.randn(2, 1, 32, 16)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decays", [1, 32])
def test_the_delta_rule_of_the_real_fla_matches_the_reference(fla, caplog, decays):
    agree(ops.delta_rule, HALF, *delta_inputs(decays), fp32=[3, 4, 5])
    if "Hopper" in caplog.text:
        pytest.skip(caplog.messages[0])
    assert "plain PyTorch" not in caplog.text


def test_without_fla_the_delta_rule_falls_back_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr("areno_kernels.gpu.optional.resolve_name", lambda _: 1 / 0)
    monkeypatch.setattr("areno_kernels.gpu.fla._refuses_gradients", lambda _: False)  # on Hopper
    for _ in range(2):
        agree(ops.delta_rule, HALF, *delta_inputs(1), fp32=[3, 4, 5])
    (line,) = caplog.messages
    assert "did not load (division by zero)" in line


def one_sequence(q, k, v, softmax_scale, causal, window_size, softcap):
    """What flash-attn 2.8's documentation says that it computes, within its stated limits."""
    assert q.dtype == k.dtype == v.dtype == HALF and q.shape[2] <= 256
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    after = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    hidden = (after > 0) & causal | (window_size[0] >= 0) & (after < -window_size[0])
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * softmax_scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v).to(
        HALF
    )


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    spans = zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True)
    return torch.cat([one_sequence(q[a:b], k[c:d], v[c:d], **options) for (a, b), (c, d) in spans])


def with_kvcache(q, k_cache, v_cache, *, cache_seqlens, block_table, **options):
    assert cache_seqlens.dtype == block_table.dtype == torch.int32 and not k_cache.shape[1] % 256
    rows = [
        one_sequence(own, *(x[pages].flatten(0, 1)[:length] for x in (k_cache, v_cache)), **options)
        for own, pages, length in zip(q, block_table, cache_seqlens, strict=True)
    ]
    return torch.stack(rows)


@pytest.fixture
def flash_calls(monkeypatch):
    """flash-attn runs only on a GPU. Elsewhere, the two functions above stand in for it."""
    library = SimpleNamespace(flash_attn_varlen_func=varlen, flash_attn_with_kvcache=with_kvcache)
    if DEVICE == "cuda":
        library = pytest.importorskip("flash_attn")
    calls = []

    def resolve(target):
        function = getattr(library, target.removeprefix("flash_attn:"))
        return lambda *a, **k: calls.append(target) or function(*a, **k)

    monkeypatch.setattr("areno_kernels.gpu.optional.resolve_name", resolve)
    return calls


@pytest.mark.parametrize(
    ("backend", "shares", "dim", "window", "is_used"),
    [
        ("auto", False, 16, None, True),
        ("auto", True, 16, None, False),
        ("flash", True, 16, 7, True),
        ("native", False, 16, 7, False),
        ("flash", True, 264, 7, False),
    ],
)
def test_flash_attention_on_a_forest_matches_the_reference(
    flash_calls, caplog, backend, shares, dim, window, is_used
):
    forest = ragged_forest(0, 30) if shares else merge([[0] * 9, [1] * 20])[0]
    q, (k, v) = torch.randn(len(forest), 4, dim), torch.randn(2, len(forest), 2, dim)
    agree(
        ops.attention,
        HALF,
        q,
        k,
        v,
        replace(forest.visibility, attn_backend=backend),
        dim**-0.5,
        window,
    )
    assert bool(flash_calls) == is_used
    assert ("up to 256, and not 264" in caplog.text) == (dim == 264)


@pytest.mark.parametrize(
    ("chip", "cap", "sinks", "obstacle"),
    [(80, 1.5, None, ""), (80, None, torch.ones(2), "no sinks"), (75, None, None, "Ampere")],
)
def test_flash_attention_takes_a_cap_but_no_sinks_and_no_t4(
    flash_calls, caplog, monkeypatch, chip, cap, sinks, obstacle
):
    monkeypatch.setattr("areno_kernels.gpu.chips.chip_of", lambda _: chip)
    q, k, v = torch.randn(3, 20, 2, 16)
    seen = merge([[0] * 20])[0].visibility
    agree(ops.attention, HALF, q, k, v, seen, 0.5, None, None, cap, sinks, fp32=[8])
    assert bool(flash_calls) != bool(obstacle) and obstacle in caplog.text


@pytest.mark.parametrize(("page_size", "window"), [(256, None), (256, 40), (16, None)])
def test_flash_attention_in_decode_matches_the_reference(flash_calls, caplog, page_size, window):
    table, k, v = paged([300, 1, 256], page_size, 1, 16, HALF)
    q = torch.randn(3, 2, 16).to(HALF)
    wide = (x.cpu().double() for x in (q, k, v))
    expected = ops.attention.reference(*wide, table.on_host(), 0.2, window)
    for _ in range(2):
        output = KERNELS.ops["paged_attention"](q.to(DEVICE), k, v, table, 0.2, window)
        assert_near(output, expected, HALF)
    assert (len(flash_calls), len(caplog.messages)) == ((2, 0) if page_size == 256 else (0, 1))


@pytest.mark.parametrize(("backend", "lines"), [("auto", 0), ("flash", 1)])
def test_a_missing_flash_attn_is_mentioned_only_if_it_was_asked_for(
    monkeypatch, caplog, backend, lines
):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    forest = ragged_forest(0, 8)
    q, k, v = torch.randn(3, len(forest), 1, 16)
    agree(ops.attention, HALF, q, k, v, replace(forest.visibility, attn_backend=backend), 0.2)
    assert caplog.text.count("it is not installed") == lines
