"""Every build of the integer kernels gives the reference's bits, and no sum overflows."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from areno import ops
from areno_kernels.cpu import integer
from areno_quant import rounding
from areno_quant.integer import RotatedMatrix
from areno_quant.nf4 import NF4

each_size = pytest.mark.parametrize("bits", [8, 4])


def encoded(weight, bits):
    matrix = RotatedMatrix(weight.shape, bits)
    matrix.load_state_dict(matrix.encoded(weight), assign=True)
    return matrix


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_same_as_reference(matrix, x, grad):
    for a, is_projection in ((x, True), (grad, False)):
        expected = matrix.multiply(a, None, is_projection)
        for plainly in (False, True):
            assert torch.equal(integer.multiply(a, matrix, None, is_projection, plainly), expected)


@each_size
@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 2, 3, 4, 5, 7, 49, 101]),
    height=st.sampled_from([1, 3, 52, 64, 197, 2100]),
    width=st.sampled_from([1, 7, 40, 64, 320, 576, 2304]),
)
def test_both_products_have_the_references_bits(bits, rows, height, width):
    torch.manual_seed(rows + height + width)
    x, grad = torch.randn(rows, width) ** 3, torch.randn(rows, height) ** 3
    assert_same_as_reference(encoded(torch.randn(height, width), bits), x, grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [5, 52, 576, 4096])
def test_encoding_gives_the_references_codes(dtype, width):
    weight = torch.cat([torch.randn(8, width) ** 3, torch.zeros(1, width)]).to(dtype)
    matrix = RotatedMatrix(weight.shape, 4)
    for books in (None, matrix.codebooks):
        layout = weight, matrix.factors, matrix.rotation, books
        (codes, scales), expected = (
            integer.encode(*layout),
            rounding.integer_encode.reference(*layout),
        )
        torch.testing.assert_close(scales, expected[1])
        # A 4-bit row's deviation is summed in another order, which may change a value's bin.
        assert (codes != expected[0]).float().mean() <= (0 if books is None else 0.005)


@each_size
@pytest.mark.parametrize("pattern", ["ones", "one group", "one pair", "signs"])
def test_operands_that_line_up_with_the_weights_overflow_nothing(bits, pattern):
    index = torch.arange(512)
    rotated = {
        "ones": torch.ones(512),
        "one group": ((index % 32 < 2) & (index < 256)).float(),
        "one pair": (index < 2).float(),
        "signs": torch.randn(512).sign(),
    }[pattern]
    row = rounding.hadamard(rotated, 512) * rounding.signs(512)  # the rotation gives `rotated` back
    both = torch.tensor([[1.0], [-1.0]])
    assert_same_as_reference(encoded(row.repeat(512, 1), bits), both * row, both * rotated)


# 4 bits lose 7.5% of a row's norm. The outlier column makes that norm 1.2 times the others'.
@pytest.mark.parametrize(("bits", "forward", "backward"), [(8, 0.016, 0.018), (4, 0.095, 0.08)])
def test_products_are_near_the_float_ones_despite_outliers(bits, forward, backward):
    weight, x = torch.randn(300, 2048), torch.randn(9, 2048)
    weight[:, 5] *= 30
    x[:, 77] *= 300
    grad = torch.randn(9, 300)
    y = ops.linear(x.requires_grad_(), encoded(weight, bits))
    y.backward(grad)
    assert relative_error(y.detach(), x.detach() @ weight.T) < forward
    assert relative_error(x.grad, grad @ weight) < backward


def test_balancing_saves_a_matrix_whose_large_input_has_a_small_column():
    weight, x = torch.randn(300, 512), torch.randn(9, 512)
    weight[:, 77] /= 50
    x[:, 77] *= 500
    balanced = RotatedMatrix(weight.shape, 8)
    for part in weight.split(100):
        balanced.balance(part)
    balanced.load_state_dict(balanced.encoded(weight), assign=True)
    errors = [
        relative_error(ops.linear(x, m), x @ weight.T) for m in (balanced, encoded(weight, 8))
    ]
    assert errors[0] < 0.02 < 0.1 < errors[1]
    assert relative_error(balanced.dequantized(), weight) < 0.01


def test_four_bits_are_closer_to_the_weights_than_nf4():
    weight = torch.randn(64, 1024)
    ours, theirs = encoded(weight, 4).dequantized(), NF4({}).quantize(weight).dequantized()
    assert relative_error(ours, weight) < 0.85 * relative_error(theirs, weight)


@each_size
def test_a_token_has_the_same_bits_in_any_batch_and_a_broken_one_shows(bits):
    matrix, x = encoded(torch.randn(70, 192), bits), torch.randn(60, 192)
    x[1], x[2], x[3, 9], x[4, 0] = 0, 1e-25 * x[0], torch.nan, torch.inf
    y = ops.linear(x, matrix)
    assert torch.equal(y[5:], torch.cat([ops.linear(row[None], matrix) for row in x[5:]]))
    assert not y[1].any() and y[3:5].isnan().all()
    assert relative_error(1e25 * y[2], y[0]) < 0.01


@each_size
def test_each_expert_multiplies_its_own_rows(bits):
    matrix, ends = encoded(torch.randn(4, 45, 96), bits), torch.tensor([0, 3, 60, 61])
    x, grad, results = torch.randn(64, 96, requires_grad=True), torch.randn(64, 45), []
    for op in (ops.grouped_linear, ops.grouped_linear.reference):
        y = op(x, matrix, ends)
        results.append((y, *torch.autograd.grad(y, x, grad)))
    assert all(map(torch.equal, *results))
