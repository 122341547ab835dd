"""Each C++ kernel matches core's reference op."""

import random
from typing import get_args
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from areno import ops
from areno.batch.forest import PageTable, Visibility, merge
from areno.ops.dispatch import Op
from areno_kernels.cpu import native
from areno_kernels.cpu.table import KERNELS
from areno_models_common.convolution import convolve, convolve_step
from areno_models_common.linear_attention import linear_attention, linear_attention_step
from areno_quant.rounding import integer_encode
from helpers.quantized import random_matrix
from helpers.threads import threads


def agree(op, *arguments, constant=()):
    """The kernel's output and gradients against the reference's, which runs in float64."""
    results, direction = [], None
    for function, dtype in ((op.reference, torch.float64), (KERNELS.ops[op.name], torch.float32)):
        inputs, leaves = list(arguments), []
        for index, value in enumerate(arguments):
            if torch.is_tensor(value) and value.is_floating_point():
                inputs[index] = value.to(dtype)
                if index not in constant:
                    leaves.append(inputs[index].clone().requires_grad_())
                    inputs[index] = leaves[-1].clone()
        output = function(*inputs)
        if isinstance(output, tuple):
            output = torch.cat([each.flatten() for each in output])
        direction = torch.randn(output.shape) if direction is None else direction
        results.append([output, *torch.autograd.grad(output, leaves, direction.to(dtype))])
    for expected, actual in zip(*results, strict=True):
        scale = max(1.0, float(expected.detach().abs().max()))
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=5e-6 * scale)


@pytest.mark.parametrize("channelwise", [False, True])
@pytest.mark.parametrize(
    ("tokens", "keys", "values"), [(1, 3, 5), (16, 16, 32), (33, 19, 41), (70, 8, 6), (5, 9, 70)]
)
def test_the_delta_rule_matches_the_reference_whole_and_token_by_token(
    tokens, keys, values, channelwise
):
    q, k = torch.nn.functional.normalize(torch.randn(2, 2, 3, tokens, keys), dim=-1)
    log_decay = -0.3 * torch.rand(2, 3, tokens, keys if channelwise else 1)
    inputs = q, k, torch.randn(2, 3, tokens, values), log_decay, torch.rand(2, 3, tokens, 1)
    state = torch.randn(2, 3, keys, values)
    agree(ops.delta_rule, *inputs, state)

    whole, last = ops.delta_rule(*inputs, state)
    with threads(3):
        for at in range(tokens):
            output, state = ops.delta_rule(*(x[:, :, at : at + 1] for x in inputs), state)
            assert torch.equal(output[:, :, 0], whole[:, :, at])
    assert torch.equal(state, last)


@pytest.mark.parametrize(("tokens", "keys", "values"), [(1, 3, 5), (70, 19, 150)])
def test_linear_attention_matches_the_reference_whole_and_token_by_token(tokens, keys, values):
    q, k = torch.randn(2, 2, 3, tokens, keys)
    inputs = q, k, torch.randn(2, 3, tokens, values), -0.3 * torch.rand(2, 3, tokens, 1)
    agree(linear_attention, *inputs, state := torch.randn(2, 3, keys, values))
    whole, last = linear_attention(*inputs, state)
    for at in range(tokens):
        output, state = linear_attention(*(x[:, :, at : at + 1] for x in inputs), state)
        assert torch.equal(output[:, :, 0], whole[:, :, at])
    assert torch.equal(state, last)


def test_a_delta_step_updates_only_its_slots():
    q, k, v = torch.randn(3, 2, 3, 1, 70)
    inputs, slots = (q, k, v, -torch.rand(2, 3, 1, 1), torch.rand(2, 3, 1, 1)), torch.tensor([3, 1])
    states = torch.randn(5, 3, 70, 70)
    expected = ops.delta_step.reference(*inputs, after := states.clone(), slots)
    assert torch.equal(ops.delta_step(*inputs, states, slots), expected)
    assert torch.equal(states, after)


def test_a_step_of_linear_attention_updates_only_its_slots():
    inputs, slots = (*torch.randn(3, 2, 3, 1, 70), -torch.rand(2, 3, 1, 1)), torch.tensor([3, 1])
    states = torch.randn(5, 3, 70, 70)
    expected = linear_attention_step.reference(*inputs, after := states.clone(), slots)
    assert torch.equal(linear_attention_step(*inputs, states, slots), expected)
    assert torch.equal(states, after)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 70), st.integers(1, 5))
def test_the_convolution_matches_torchs(batch, tokens, channels, lags):
    seen, weight = torch.randn(batch, tokens + lags - 1, channels), torch.randn(channels, lags)
    agree(convolve, seen, weight)
    expected = torch.nn.functional.conv1d(seen.mT, weight[:, None], groups=channels).mT
    torch.testing.assert_close(convolve(seen, weight), expected)
    slots, tails = 1 + torch.randperm(batch), torch.zeros(batch + 1, lags - 1, channels)
    tails[slots] = seen[:, : lags - 1]
    steps = [convolve_step(x, weight, tails, slots) for x in seen[:, lags - 1 :].unbind(1)]
    assert torch.equal(torch.stack(steps, 1), convolve(seen, weight)) and not tails[0].any()


def test_every_op_has_a_kernel():
    every = {name: op for name, op in vars(ops).items() if isinstance(op, Op)}
    every |= {
        op.name: op
        for op in (integer_encode, linear_attention, linear_attention_step, convolve, convolve_step)
    }
    assert {name for name, op in every.items() if type(op) is Op} <= set(KERNELS.ops) <= set(every)


@given(st.integers(1, 170), st.integers(1, 70), st.integers(1, 70), st.integers(1, 4))
def test_linear_matches_the_reference(rows, in_size, out_size, thread_count):
    with threads(thread_count):
        weight, bias = torch.randn(out_size, in_size), torch.randn(out_size)
        agree(ops.linear, torch.randn(rows, in_size), weight, bias)


@pytest.mark.parametrize("shape", [(301, 600, 1700), (700, 1601, 290), (33, 1100, 500)])
def test_linear_matches_the_reference_across_cache_blocks(shape):
    rows, in_size, out_size = shape
    agree(ops.linear, torch.randn(rows, in_size), torch.randn(out_size, in_size))


@given(st.integers(1, 150), st.integers(1, 700), st.integers(1, 70))
def test_a_bf16_weight_gives_the_bits_of_its_fp32_copy(rows, in_size, out_size):
    x = torch.randn(rows, in_size, requires_grad=True)
    narrow = torch.randn(out_size, in_size).bfloat16()
    ours, wide = (ops.linear(x, weight) for weight in (narrow, narrow.float()))
    grads = [torch.autograd.grad(y, x, ours.detach())[0] for y in (ours, wide)]
    assert torch.equal(ours, wide) and torch.equal(*grads)


@pytest.fixture
def in_pairs(request, library, monkeypatch):
    """Turns bf16 products on. Only the AVX-512 build has the instruction: the others emulate it."""
    name = request.node.callspec.params["library"]
    has_instruction = name == "avx512" or (name == "clang" and "avx512" in native.built_targets())
    if has_instruction and not library.multiplies_bf16:
        pytest.skip("this processor has no bf16 instructions")
    monkeypatch.setattr(library, "multiplies_bf16", True)


def bf16_product(x, weight, direction):
    """Returns a projection in bf16, with the gradients of its input and its weight."""
    x, weight = x.clone().requires_grad_(), torch.nn.Parameter(weight.bfloat16())
    weight.rounds_inputs, weight.grad_dtype = True, torch.float32
    (y := ops.linear(x, weight)).backward(direction)
    return y.detach(), x.grad, weight.grad


PAIRED_SHAPES = [(1, 2, 2), (7, 70, 34), (33, 450, 50), (131, 38, 66), (9, 1400, 1320)]
PAIRED_SHAPES += [(13, 2, 18), (16, 130, 40), (31, 66, 22), (48, 70, 98)]  # rows fill the lanes


@pytest.mark.parametrize(("rows", "in_size", "out_size"), PAIRED_SHAPES)
def test_a_bf16_product_rounds_its_operands_and_sums_in_fp32(in_pairs, rows, in_size, out_size):
    inputs = torch.randn(rows, in_size), torch.randn(out_size, in_size), torch.randn(rows, out_size)
    x, weight, direction = (each.bfloat16().double() for each in inputs)
    expected = x @ weight.T, direction @ weight, direction.T @ x
    for ours, exact in zip(found := bf16_product(*inputs), expected, strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=5e-6 * exact.abs().max())
    with threads(3):
        alone = bf16_product(inputs[0][-1:], inputs[1], inputs[2][-1:])
    assert torch.equal(alone[0], found[0][-1:])


@pytest.mark.parametrize(("rows", "in_size", "out_size"), PAIRED_SHAPES)
def test_bf16_products_have_the_bits_of_the_portable_emulation(
    in_pairs, monkeypatch, rows, in_size, out_size
):
    # Sums of small integers are exact, however a processor orders and rounds the two products.
    shapes = (rows, in_size), (out_size, in_size), (rows, out_size)
    inputs = [torch.randint(-60, 61, shape).float() for shape in shapes]
    found = bf16_product(*inputs)
    portable = native.Library([*native.built_targets().values()][-1])
    portable.multiplies_bf16 = True
    monkeypatch.setattr(native, "library", portable)
    assert all(map(torch.equal, found, bf16_product(*inputs)))
    assert torch.equal(found[0], inputs[0] @ inputs[1].T)


@pytest.mark.parametrize(("rows", "size"), [(1, 3), (5, 37), (300, 64)])
def test_a_rounded_product_comes_back_whole_from_a_bf16_store(rows, size):
    x, weight = torch.randn(rows, 20), torch.randn(size, 20).bfloat16()
    expected = ops.linear(x, weight).bfloat16()
    weight.rounds_outputs = True
    y = ops.linear(x, weight)
    assert torch.equal(y, expected.float())
    store, slots = torch.zeros(rows + 2, size, dtype=torch.bfloat16), torch.randperm(rows) + 1
    ops.write_cache(store, slots, y)
    assert torch.equal(store[slots], expected) and not store[[0, -1]].any()
    assert torch.equal(ops.cached_linear(x * 0, weight, store, slots, slots[:0]), y)


def test_adamw_rounds_new_weights_as_torch_does():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0, 3.4e38, torch.inf])
    all_ones = torch.tensor([-1], dtype=torch.int32).view(torch.float32)  # a NaN
    param = torch.cat([torch.randn(100), ties, all_ones])
    rounded = torch.empty_like(param, dtype=torch.bfloat16)
    settings = {"step": 1, "lr": 0.0, "betas": (0.9, 0.9), "eps": 1e-8, "weight_decay": 0.0}
    ops.adamw(param, *torch.zeros(3, len(param)), rounded, **settings, grad_scale=1.0)
    torch.testing.assert_close(rounded, param.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 20, 150])
@pytest.mark.parametrize("spans", [[(0, 50)], [(0, 7), (7, 1), (30, 20)], [(11, 33)]])
def test_low_rank_terms_match_the_reference(rows, spans):
    def flat(add):
        def added(y, x, *matrices):
            pairs = zip(spans, matrices[::2], matrices[1::2], strict=True)
            return add(y, x, [ops.LowRankTerm(span[0], *own, 0.7) for span, *own in pairs])

        return added

    matrices = [torch.randn(shape) for _, size in spans for shape in ((3, 41), (size, 3))]
    with patch.dict(KERNELS.ops, added=flat(KERNELS.ops["add_low_rank"])):
        op = Op(flat(ops.add_low_rank.reference))
        agree(op, torch.randn(rows, 50), torch.randn(rows, 41), *matrices)


@given(st.integers(1, 150), st.integers(1, 99), st.integers(1, 3))
def test_each_rows_adapter_has_the_bits_of_its_training(rows, size, thread_count):
    def terms(rank, *spans):
        shapes = ((first, (rank, size), (count, rank)) for first, count in spans)
        return [ops.LowRankTerm(f, torch.randn(d), torch.randn(u), 0.7) for f, d, u in shapes]

    adapters = [terms(16, (0, 20), (20, 37)), [], terms(3, (5, 9)), terms(40, (0, 57))]
    x, y, chosen = torch.randn(rows, size), torch.randn(rows, 57), torch.randint(4, (rows,))
    trained = [ops.add_low_rank(y.clone(), x, own) if own else y for own in adapters]
    expected = torch.stack(trained)[chosen, torch.arange(rows)]
    with torch.no_grad(), threads(thread_count):
        for add in (ops.add_low_rank_by_row, ops.add_low_rank_by_row.reference):
            assert torch.equal(add(y.clone(), x, adapters, chosen), expected)
        assert torch.equal(ops.add_low_rank(y.clone(), x, adapters[0]), trained[0])


@pytest.mark.parametrize("name", get_args(ops.Activation))
def test_an_activation_matches_the_reference_and_has_the_same_bits_anywhere(name):
    x = 6 * torch.randn(5, 3, 45)
    agree(ops.activate, x, name)
    alone = torch.stack([ops.activate(each[None], name)[0] for each in x[:, 1].flatten()])
    assert torch.equal(ops.activate(x[:, 1], name).flatten(), alone)


@pytest.mark.parametrize(("counts", "rest"), [([0, 3, 0, 17, 1], 4), ([140, 0, 9], 0)])
def test_grouped_linear_matches_the_reference(counts, rest):
    x, weight = torch.randn(sum(counts) + rest, 45), torch.randn(len(counts), 33, 45)
    agree(ops.grouped_linear, x, weight, torch.tensor(counts).cumsum(0))


@settings(max_examples=40)
@given(
    st.integers(1, 19),
    st.integers(1, 11),
    st.sampled_from([2, 24, 64]),
    st.sampled_from([None, 1, 21]),
)
def test_the_decode_kernel_has_the_bits_of_the_general_one(page_size, group, dim, window):
    lengths, pages = torch.randint(1, 90, (4,)), torch.randperm(360)
    table = PageTable(lengths, torch.arange(4) * 90, pages, page_size, 90)
    q, (k, v) = torch.randn(4, 2 * group, dim), torch.randn(2, 360 * page_size, 2, dim)
    expected = ops.attention(q, k, v, table.on_host(), 0.3, window)
    assert torch.equal(ops.paged_attention(q, k, v, table, 0.3, window), expected)


def test_gradients_of_a_shared_parameter_add_up_in_place():
    start, tokens, grads = torch.randn(11, 7), torch.tensor([3, 3, 0, 10]), []
    for embed, project in ((ops.embedding, ops.linear), (ops.embedding.reference, torch.inner)):
        weight = torch.nn.Parameter(start.clone())
        for _ in range(2):
            project(embed(weight, tokens), weight).square().sum().backward()
        grads.append(weight.grad)
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-4)


def test_an_activation_edited_in_place_is_not_rebuilt():
    x, weight = torch.randn(5, 8, requires_grad=True), torch.nn.Parameter(torch.randn(3, 4))
    hidden = ops.swiglu(x).mul_(2)
    ops.linear(hidden, weight).sum().backward()
    torch.testing.assert_close(weight.grad, hidden.detach().sum(0).expand(3, 4))


@settings(max_examples=40)
@given(st.integers(1, 200), st.integers(1, 4), st.integers(2, 45))
def test_norm_rope_gates_and_embedding_match_the_reference(rows, heads, half):
    x, angles = torch.randn(rows, heads, 2 * half), 10 * torch.randn(rows, half)
    agree(ops.rms_norm, x, torch.randn(2 * half), 1e-5)
    agree(ops.rope, x, angles.cos(), angles.sin(), constant=(1, 2))
    agree(ops.swiglu, 5 * x.flatten(1))
    agree(ops.geglu, 5 * x.flatten(1))
    agree(ops.embedding, x.flatten(1), torch.randint(rows, (9,)))


def test_swiglu_saturates_without_nan():
    agree(ops.swiglu, torch.tensor([[-1e4, -100.0, 0.0, 100.0, 1e4, 1, 1, 1, 1, 1]]))


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 5), st.sampled_from([2, 10, 64]))
def test_attention_on_forests_matches_the_reference(seed, kv_heads, group, dim):
    rng = random.Random(seed)
    sequences = [rng.choices([0, 1], k=rng.randint(1, 70))]
    for _ in range(rng.randint(0, 5)):
        stem = rng.choice(sequences)[: rng.randint(0, 70)]
        sequences.append(stem + rng.choices([0, 1], k=rng.randint(1, 40)))
    forest, _ = merge(sequences)
    k, v = torch.randn(2, len(forest), kv_heads, dim)
    with threads(rng.randint(1, 4)):
        q = torch.randn(len(forest), kv_heads * group, dim)
        agree(ops.attention, q, k, v, forest.visibility, dim**-0.5)


def test_attention_has_the_same_bits_in_prefill_chunks_and_paged_decode():
    length, page = 75, 8
    q, (k, v) = torch.randn(length, 6, 24), torch.randn(2, length, 2, 24)
    whole = ops.attention(q, k, v, Visibility.of([length], [[(0, length)]]), 0.2)

    starts = [page * index for index in random.Random(0).sample(range(20), 10)]
    slots = torch.tensor([start + offset for start in starts for offset in range(page)])[:length]
    keys, values = torch.full((2, 20 * page, 2, 24), torch.nan)  # unwritten slots are never read
    keys[slots], values[slots] = k, v
    for first, end in ((0, 1), (1, 30), (30, 31), (31, 74), (74, 75)):
        runs = [(s, min(page, end - i * page)) for i, s in enumerate(starts) if i * page < end]
        inputs = q[first:end], keys, values, Visibility.of([end - first], [runs]), 0.2
        assert torch.equal(ops.attention(*inputs), whole[first:end])
        torch.testing.assert_close(ops.attention.reference(*inputs), whole[first:end])


@pytest.mark.parametrize("vocab", [1, 7, 256, 1001])
def test_sampling_and_log_probs_match_the_reference(vocab):
    logits, temperature = 3 * torch.randn(300, vocab), 0.3 + torch.rand(300)
    logits[:, 1::3] = -torch.inf
    uniform = torch.rand(300, dtype=torch.float64)
    uniform[0] = 0
    tokens, logprobs = ops.sample(logits, temperature, uniform)
    expected_tokens, expected_logprobs = ops.sample.reference(logits, temperature, uniform)
    assert torch.equal(tokens, expected_tokens)
    torch.testing.assert_close(logprobs, expected_logprobs)
    assert torch.equal(ops.token_logprobs(logits, temperature, tokens), logprobs)
    agree(ops.token_logprobs, logits, temperature, tokens, constant=(1,))


def test_the_extreme_uniforms_never_pick_an_impossible_token():
    logits = torch.randn(200, 700)
    logits[:, :300] = logits[:, 520:] = -torch.inf
    for uniform in (0.0, 1 - 2**-53):
        uniforms = torch.full((200,), uniform, dtype=torch.float64)
        for sample in (ops.sample, ops.sample.reference):
            assert sample(logits, torch.ones(200), uniforms)[1].isfinite().all()


@pytest.mark.parametrize("size", [5, 10_001])
def test_adamw_matches_the_reference(size):
    ours = [torch.randn(size), torch.zeros(size), torch.zeros(size), torch.zeros(size)]
    theirs = [tensor.clone() for tensor in ours]
    for step in range(1, 5):
        theirs[1].copy_(ours[1].normal_())
        options = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
        ops.adamw(*ours, step=step, grad_scale=0.5, **options)
        ops.adamw.reference(*theirs, step=step, grad_scale=0.5, **options)
        torch.testing.assert_close(ours, theirs)


def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads():
    x, weight, angles = torch.randn(333, 590), torch.randn(205, 590), torch.randn(333, 59)
    uniform, warm = torch.rand(333, dtype=torch.float64), torch.full((333,), 0.7)
    cos, sin = angles.cos(), angles.sin()
    for compute in (
        lambda rows: ops.linear(x[rows], weight),
        lambda rows: ops.rms_norm(x[rows], weight[0], 1e-6),
        lambda rows: ops.rope(x[rows].view(-1, 5, 118), cos[rows], sin[rows]),
        lambda rows: ops.swiglu(x[rows]),
        lambda rows: ops.sample(x[rows], warm[rows], uniform[rows])[1],
    ):
        whole = compute(slice(None))
        for count in (1, 2, 3, 4, 5, 8, 9, 17, 128, 129, 200):
            rows = slice(count // 2, count // 2 + count)
            with threads(1 + count % 3):
                assert torch.equal(compute(rows), whole[rows])


@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_a_lone_row_has_its_bits_in_a_batch_where_whole_vectors_fill_the_weight(
    in_vectors, out_vectors, thread_count, is_bf16
):
    x, weight = torch.randn(3, 16 * in_vectors), torch.randn(16 * out_vectors, 16 * in_vectors)
    weight = weight.bfloat16() if is_bf16 else weight
    with threads(thread_count):
        assert torch.equal(ops.linear(x[:1], weight), ops.linear(x, weight)[:1])


def assert_bits_of_the_dequantized(op, rows, shape, form, dtype, *others, rounds_inputs=False):
    x, direction = torch.randn(rows, shape[-1], requires_grad=True), torch.randn(rows, shape[-2])
    results = []
    for weight in random_matrix(shape, *form, dtype):
        weight.rounds_inputs = rounds_inputs
        y = op(x, weight, *others)
        results.append((y, *torch.autograd.grad(y, x, direction)))
    assert all(map(torch.equal, *results))


# Each is the bits of a code and the size of a block. The last two are too small for the kernel.
FORMS = st.sampled_from([(4, 64), (4, 32), (4, 16), (8, 128), (8, 16), (4, 8), (8, 3)])
FEW_OR_MANY = st.integers(1, 9) | st.integers(10, 60)


@given(FEW_OR_MANY, st.integers(1, 170), st.integers(1, 12), FORMS, st.booleans())
def test_a_quantized_weight_gives_the_bits_of_its_values(rows, out_size, blocks, form, is_bf16):
    shape, dtype = (out_size, blocks * form[1]), torch.bfloat16 if is_bf16 else torch.float32
    with threads(1 + rows % 3):
        assert_bits_of_the_dequantized(ops.linear, rows, shape, form, dtype)


@pytest.mark.parametrize("form", [(4, 64), (8, 16)])
@pytest.mark.parametrize(
    ("rows", "out_size", "in_size"), [(1, 2, 64), (7, 70, 192), (33, 1400, 1408)]
)
def test_so_does_one_whose_products_are_in_bf16(in_pairs, form, rows, out_size, in_size):
    shape = out_size, in_size
    assert_bits_of_the_dequantized(
        ops.linear, rows, shape, form, torch.bfloat16, rounds_inputs=True
    )


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(1, 3), FORMS)
def test_so_do_quantized_experts(counts, rest, form):
    shape, ends = (len(counts), 37, 2 * form[1]), torch.tensor(counts).cumsum(0)
    rows = sum(counts) + rest
    assert_bits_of_the_dequantized(ops.grouped_linear, rows, shape, form, torch.float32, ends)


@pytest.mark.parametrize(("cap", "has_sinks"), [(1.5, False), (None, True), (50.0, True)])
@pytest.mark.parametrize("window", [None, 7])
def test_attention_with_a_soft_cap_or_sinks_matches_the_reference_and_decoding(
    cap, has_sinks, window
):
    forest, _ = merge([[0] * 30 + [1] * 9, [0] * 30 + [2] * 4])
    q, (k, v) = 2 * torch.randn(len(forest), 6, 10), torch.randn(2, len(forest), 2, 10)
    sinks = 3 * torch.randn(6) if has_sinks else None
    agree(ops.attention, q, k, v, forest.visibility, 0.4, window, None, cap, sinks)
    whole = ops.attention(q, k, v, forest.visibility, 0.4, window, None, cap, sinks)
    table = PageTable(torch.tensor([39]), torch.tensor([0]), torch.arange(10), 4, 10)
    with threads(2):
        step = ops.paged_attention(q[38:39], k, v, table, 0.4, window, cap, sinks)
    assert torch.equal(step, whole[38:39])
