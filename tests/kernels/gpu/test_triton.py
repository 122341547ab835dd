"""Each Triton kernel matches core's reference op, in Triton's interpreter or on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from areno import ops
from areno.batch.forest import Visibility, merge
from helpers.gpu_kernels import (
    DEVICE,
    KERNELS,
    agree,
    assert_near,
    each_dtype,
    launch,
    paged,
    ragged_forest,
)
from helpers.quantized import random_matrix


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernel(op, *arguments, **options):
    moved = (each.to(DEVICE) if torch.is_tensor(each) else each for each in arguments)
    return KERNELS.ops[op.name](*moved, **options)


@each_dtype
@pytest.mark.parametrize(("tokens", "heads", "dim"), [(1, 1, 2), (37, 3, 46), (5, 1, 2100)])
def test_norms_rope_gates_and_embedding_match_the_reference(dtype, tokens, heads, dim):
    x = torch.randn(tokens, heads + 2, dim + 6).to(dtype)[:, 1:-1, :dim]  # read in place
    weight, angles = torch.randn(dim), 10 * torch.randn(tokens, dim // 2)
    agree(ops.rms_norm, dtype, x, weight, 1e-5, fp32=[1])
    agree(ops.add_rms_norm, dtype, x[:, 0], torch.randn(tokens, dim), weight, 1e-5, fp32=[2])
    agree(ops.rope, dtype, x, angles.cos(), angles.sin(), fp32=[1, 2], constant=[1, 2])
    agree(ops.swiglu, dtype, 4 * x.flatten(1))
    agree(ops.geglu, dtype, 4 * x.flatten(1))
    agree(ops.embedding, dtype, x.flatten(1), torch.randint(tokens, (9,)))


def test_a_norms_weight_sums_its_gradient_over_more_rows_than_programs(monkeypatch):
    monkeypatch.setattr("areno_kernels.gpu.norm._MOST_PARTS", 2)
    agree(ops.rms_norm, torch.float32, torch.randn(23, 500), torch.randn(500), 1e-6)


@each_dtype
@pytest.mark.parametrize("shape", [(3, 200), (5,)])
def test_cache_writes_match_the_reference(dtype, shape):
    x, slots = torch.randn(4, 2, *shape).to(dtype)[:, 1], torch.tensor([6, 0, 3, 8])
    expected = torch.randn(9, *shape).to(dtype)
    store = expected.clone().to(DEVICE)
    kernel(ops.write_cache, store, slots, x)
    ops.write_cache.reference(expected, slots, x)
    assert torch.equal(store.cpu(), expected)


@each_dtype
@pytest.mark.parametrize(
    ("seed", "kv_heads", "group", "dim", "window"),
    [
        (0, 2, 3, 24, None),
        (1, 1, 1, 128, None),
        (2, 1, 2, 10, 9),
        (3, 1, 1, 512, 40),
        (4, 1, 7, 8, 1),
        (5, 1, 4, 64, 100),
        (6, 2, 2, 128, None),
        (7, 1, 2, 256, None),
    ],
)
def test_attention_on_forests_matches_the_reference(dtype, seed, kv_heads, group, dim, window):
    forest = ragged_forest(seed, 50 if dim > 128 else 150)
    q = torch.randn(len(forest), kv_heads * group, dim)
    (k, v) = torch.randn(2, len(forest), kv_heads, dim)
    agree(ops.attention, dtype, q, k, v, forest.visibility, dim**-0.5, window)


@each_dtype
@pytest.mark.parametrize(("cap", "has_sinks"), [(1.5, False), (None, True), (3.0, True)])
def test_attention_takes_a_soft_cap_and_sinks(dtype, cap, has_sinks):
    forest, sinks = ragged_forest(0, 70), 2 * torch.randn(6) if has_sinks else None
    q, (k, v) = torch.randn(len(forest), 6, 16), torch.randn(2, len(forest), 2, 16)
    agree(ops.attention, dtype, q, k, v, forest.visibility, 0.5, 40, None, cap, sinks, fp32=[8])
    table, k, v = paged([1, 200, 64], 16, 2, 16, dtype)
    wide = [each.cpu().double() for each in (q[:3].to(dtype), k, v)]
    expected = ops.attention.reference(*wide, table.on_host(), 0.5, None, None, cap, sinks)
    ours = kernel(ops.paged_attention, q[:3].to(dtype), k, v, table, 0.5, None, cap, sinks)
    assert_near(ours, expected, dtype)


def test_a_large_batch_splits_only_its_long_contexts(monkeypatch):
    monkeypatch.setattr("areno_kernels.gpu.decode._ENOUGH_PROGRAMS", 1)
    monkeypatch.setattr("areno_kernels.gpu.decode._LEAST_KEYS", 128)
    launches, start = [], launch.start
    monkeypatch.setattr(launch, "start", lambda *all: launches.append(all) or start(*all))
    table, k, v = paged([5, 600, 128, 130], 16, 1, 16, torch.float32)
    q = torch.randn(4, 1, 16)
    expected = ops.attention.reference(*(x.cpu().double() for x in (q, k, v)), table.on_host(), 0.3)
    assert_near(kernel(ops.paged_attention, q, k, v, table, 0.3), expected, torch.float32)
    lse = launches[0][2][4]
    assert lse.isfinite().sum(1).tolist() == [1, 4, 1, 2]


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU has room only for its own chip's tiles")
@pytest.mark.parametrize(("chip", "dim", "longest"), [(75, 200, 30), (90, 128, 200)])
def test_attention_is_right_with_another_chips_tiles(monkeypatch, chip, dim, longest):
    monkeypatch.setattr("areno_kernels.gpu.chips.chip_of", lambda _: chip)
    forest = ragged_forest(0, longest)
    q, (k, v) = torch.randn(len(forest), 2, dim), torch.randn(2, len(forest), 1, dim)
    agree(ops.attention, torch.float16, q, k, v, forest.visibility, dim**-0.5)


@each_dtype
@pytest.mark.parametrize(("start", "window"), [(1, None), (70, 20), (100, None)])
def test_attention_passes_gradients_to_a_prefix_that_has_no_queries(dtype, start, window):
    whole, _ = merge([[0] * 100 + [1] * 5, [0] * 100 + [2] * 30, [0] * 100 + [2] * 9 + [3]])
    q, (k, v) = torch.randn(len(whole) - start, 4, 16), torch.randn(2, len(whole), 2, 16)
    agree(ops.attention, dtype, q, k, v, whole.after(start).visibility, 0.3, window)


@pytest.mark.parametrize("window", [None, 20])
def test_an_images_tokens_see_each_other(window):
    forest, _ = merge([[0] * 100 + [1] * 5, [0] * 100 + [2] * 30])
    ahead = torch.zeros(len(forest), dtype=torch.int64)
    ahead[10:90], ahead[110:120] = torch.arange(80).flip(0), torch.arange(10).flip(0)
    q, (k, v) = torch.randn(len(forest), 2, 16), torch.randn(2, len(forest), 1, 16)
    agree(ops.attention, torch.float32, q, k, v, forest.visibility, 0.3, window, ahead)


@each_dtype
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("page_size", "kv_heads", "group", "dim", "window"),
    [(16, 2, 3, 24, None), (5, 1, 18, 16, 70), (16, 1, 2, 512, 33), (16, 2, 4, 128, None)],
)
def test_decode_and_prefill_read_the_cache(
    monkeypatch, dtype, splits, page_size, kv_heads, group, dim, window
):
    monkeypatch.setattr("areno_kernels.gpu.decode._MOST_SPLITS", 1 if splits == 1 else 4)
    monkeypatch.setattr("areno_kernels.gpu.decode._ENOUGH_PROGRAMS", splits * 3 * kv_heads)
    table, k, v = paged([1, 200, 64], page_size, kv_heads, dim, dtype)
    decode = table.on_host()
    prefill = Visibility(torch.tensor([0, 1, 10, 74]), decode.run_offsets, decode.runs, True)
    for op, given, seen in (
        (ops.paged_attention, table, decode),
        (ops.attention, prefill, prefill),
    ):
        q = torch.randn(int(seen.token_offsets[-1]), kv_heads * group, dim).to(dtype)
        wide = (each.cpu().double() for each in (q, k, v))
        expected = ops.attention.reference(*wide, seen, dim**-0.5, window)
        assert_near(kernel(op, q, k, v, given, dim**-0.5, window), expected, dtype)


@each_dtype
@pytest.mark.parametrize(
    ("rows", "vocab", "hidden", "cap"),
    # Aligned widths, as in real models, compile to other code: its loads are pipelined.
    [
        (1, 7, 5, None),
        (150, 300, 70, 3.0),
        (33, 129, 64, None),
        (16, 256, 256, None),
        (128, 256, 256, None),
    ],
)
@pytest.mark.parametrize("chip", [75, 90])
def test_the_heads_logits_and_log_probs_match_the_reference(
    monkeypatch, chip, dtype, rows, vocab, hidden, cap
):
    if chip == 75:  # cuBLAS multiplies, as it does for fp32 everywhere
        monkeypatch.setattr("areno_kernels.gpu.chips.chip_of", lambda _: chip)
    monkeypatch.setattr("areno_kernels.gpu.head._GRADS_AT_ONCE", 1)
    monkeypatch.setattr("areno_kernels.gpu.head._ROWS_AT_ONCE", 64)
    inputs = torch.randn(rows, hidden), torch.randn(vocab, hidden) * 2 / hidden**0.5, cap
    agree(ops.head_logits, dtype, *inputs)
    settings = 0.5 + torch.rand(rows), torch.randint(vocab, (rows,))
    agree(ops.head_logprobs, dtype, *inputs, *settings, fp32=[3], constant=[3])


@pytest.mark.parametrize("vocab", [1, 7, 5000])
def test_sampling_matches_the_reference(vocab):
    logits, temperature = 3 * torch.randn(40, vocab), 0.3 + torch.rand(40)
    logits[:, 1::3] = logits[:9, 100:4500] = logits[9:12, 2000:] = -torch.inf
    uniform = torch.rand(40, dtype=torch.float64)
    tokens, logprobs = kernel(ops.sample, logits, temperature, uniform)
    expected = ops.sample.reference(logits, temperature, uniform)
    torch.testing.assert_close((tokens.cpu(), logprobs.cpu()), expected)


def test_sampling_picks_no_impossible_token_and_shows_broken_logits():
    logits = torch.randn(6, 5000)
    logits[:, :2100] = logits[:, 4000:] = -torch.inf
    logits[4, 3000], logits[5] = torch.nan, torch.nan
    uniform = torch.tensor([0, 1 - 2**-53] * 3, dtype=torch.float64)
    tokens, logprobs = kernel(ops.sample, logits, torch.ones(6), uniform)
    assert logprobs.isfinite().tolist() == [True] * 4 + [False] * 2
    assert all(0 <= token < 5000 for token in tokens.tolist())  # the next step has begun with it


@each_dtype
@pytest.mark.parametrize(
    ("counts", "rest"), [([0, 3, 0, 17, 1], 4), ([70, 0, 130], 0), ([0, 0], 2)]
)
@pytest.mark.parametrize(("outputs", "inputs"), [(140, 45), (128, 256)])
def test_grouped_linear_matches_the_reference(dtype, counts, rest, outputs, inputs):
    x, weight = torch.randn(sum(counts) + rest, inputs), torch.randn(len(counts), outputs, inputs)
    agree(ops.grouped_linear, dtype, x, weight, torch.tensor(counts).cumsum(0))


@each_dtype
@pytest.mark.parametrize(("bits", "block"), [(4, 64), (4, 2), (8, 3)])
@pytest.mark.parametrize(
    ("rows", "counts"), [(1, None), (140, None), (25, [0, 3, 17, 1]), (140, [0, 130, 9, 0])]
)
def test_a_quantized_product_matches_that_of_its_values(
    monkeypatch, dtype, bits, block, rows, counts
):
    monkeypatch.setattr("areno_kernels.gpu.quantized._SCRATCH_VALUES", 1)
    matrix, values = random_matrix(
        [*[4] * bool(counts), 45 if counts else 150, 192], bits, block, dtype
    )
    op, ends = (
        (ops.grouped_linear, [torch.tensor(counts).cumsum(0)]) if counts else (ops.linear, [])
    )
    agree(
        *(op, dtype, torch.randn(rows, 192), *ends),
        kernel=lambda x, *ends: KERNELS.ops[op.name](x, matrix.to(DEVICE), *ends),
        reference=lambda x, *ends: op.reference(x, values.double(), *ends),
    )


@each_dtype
@pytest.mark.parametrize("decays", [1, 19])
def test_the_recurrent_step_matches_the_reference(dtype, decays):
    q, k = torch.nn.functional.normalize(torch.randn(2, 3, 2, 1, 19), dim=-1).to(dtype)
    gates = -torch.rand(3, 2, 1, decays), torch.rand(3, 2, 1, 1)
    inputs, slots = (q, k, torch.randn(3, 2, 1, 41).to(dtype), *gates), torch.tensor([4, 0, 2])
    expected = torch.randn(5, 2, 19, 41, dtype=torch.float64)
    states = expected.float().to(DEVICE)
    output = kernel(ops.delta_step, *inputs, states, slots)
    assert_near(output, ops.delta_step(*(x.double() for x in inputs), expected, slots), dtype)
    assert_near(states, expected, torch.float32)


@pytest.mark.parametrize("size", [5, 2500])
def test_adamw_follows_torch_and_rounds_its_copy(size):
    theirs = torch.nn.Parameter(torch.randn(size))
    options = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    reference = torch.optim.AdamW([theirs], **options)
    param = theirs.detach().clone().to(DEVICE)
    (grad, mean, square) = torch.zeros(3, size, device=DEVICE)
    rounded = param.half()
    for step in range(1, 4):
        theirs.grad = 0.5 * grad.normal_().cpu()
        kernel(ops.adamw, param, grad, mean, square, rounded, step=step, grad_scale=0.5, **options)
        reference.step()
        torch.testing.assert_close(param.cpu(), theirs.detach())
        assert torch.equal(rounded, param.half()) and not grad.any()


def test_attention_reads_cache_offsets_past_32_bits():
    """On a CPU, the pages of these stores that are never touched take no memory."""
    count, dim = (1 << 31) // 128 + 32, 128
    k, v = (torch.empty(count, 1, dim, dtype=torch.float16, device=DEVICE) for _ in range(2))
    table, *_ = paged([20], 16, 1, dim, torch.float16)
    table.pages[:2] = torch.tensor([count // 16 - 2, count // 16 - 1])
    q, *own = torch.randn(3, 20, 1, dim).half()
    for store, x in zip((k, v), own, strict=True):
        kernel(ops.write_cache, store, torch.arange(20) + count - 32, x)
    whole = Visibility.of([20], [[(0, 20)]])
    expected = ops.attention.reference(*(x.double() for x in (q, *own)), whole, 0.1)
    far = Visibility.of([20], [[(count - 32, 20)]])
    assert_near(kernel(ops.attention, q, k, v, far, 0.1), expected, torch.float16)
    assert_near(kernel(ops.paged_attention, q[-1:], k, v, table, 0.1), expected[-1:], torch.float16)


@each_dtype
def test_a_weights_gradient_is_summed_in_fp32(dtype):
    x, weight = torch.randn(70, 128), torch.randn(48, 128) / 8
    agree(ops.linear, dtype, x, weight, torch.randn(48), fp32=[2], reference=F.linear)
    weight = torch.nn.Parameter(weight.to(DEVICE, dtype))
    weight.grad_dtype, x, grad = torch.float32, x.to(dtype), torch.randn(70, 48).to(dtype)
    for _ in range(2):
        kernel(ops.linear, x, weight).backward(grad.to(DEVICE))
    assert_near(weight.grad, 2 * grad.double().T @ x.double(), torch.float32)


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "depth", "few_tokens", "terms"),
    [
        (1, 5, 64, [(0, 7, 1)]),
        (37, 600, 64, [(0, 256, 16), (256, 32, 16), (288, 32, 16)]),
        (70, 128, 64, [(3, 130, 40), (140, 9, 2)]),
    ],
)
def test_lora_terms_match_the_reference(monkeypatch, dtype, tokens, depth, few_tokens, terms):
    monkeypatch.setattr("areno_kernels.gpu.low_rank._FEW_TOKENS", few_tokens)

    def taking_matrices(add):
        def function(y, x, *matrices):
            pairs = zip(terms, matrices[::2], matrices[1::2], strict=True)
            own = [
                ops.LowRankTerm(first, down, up, 8 / rank) for (first, _, rank), down, up in pairs
            ]
            return add(y.clone(), x, own)

        return function

    sizes = [size for _, width, rank in terms for size in ((rank, depth), (width, rank))]
    inputs = torch.randn(tokens, 320), torch.randn(tokens, depth) / depth**0.5
    ours, theirs = map(taking_matrices, (KERNELS.ops["add_low_rank"], ops.add_low_rank.reference))
    agree(ops.add_low_rank, dtype, *inputs, *map(torch.randn, sizes), kernel=ours, reference=theirs)


@pytest.mark.parametrize("vocab", [1, 7, 5000])
def test_top_k_and_top_p_keep_what_sorting_keeps(vocab):
    logits = 3 * torch.randn(12, vocab)
    logits[:4], logits[4:6, 1::3], logits[6] = logits[:4].round(), -torch.inf, -logits[6].abs()
    counts = torch.tensor([1, 2, vocab, vocab + 5, *torch.randint(vocab, (8,)) + 1]).float()
    shares = torch.tensor([1e-6, 0.3, 0.9, 0.97, 2, 0.5] * 2)
    for settings in ((counts,), (shares, 0.5 + torch.rand(12))):
        expected = ops.top_mask.reference(logits.double(), *settings)
        assert torch.equal(kernel(ops.top_mask, logits, *settings).cpu(), expected)
