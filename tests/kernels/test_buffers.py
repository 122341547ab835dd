"""A large block serves the next tensor once its own has been freed, and never before."""

import torch

from areno_kernels.cpu import buffers

LARGE = 9 << 20


def test_a_freed_block_is_used_again_and_a_live_one_is_not(monkeypatch):
    monkeypatch.setattr(buffers, "_spare", {})
    view = buffers.empty(LARGE)[5:].fill_(1)
    address, other = view.untyped_storage().data_ptr(), buffers.empty(LARGE).fill_(2)
    assert view.eq(1).all()
    del view
    assert len(buffers._spare) == 1
    with torch.inference_mode():
        assert buffers.empty(LARGE - 7).data_ptr() == address != other.data_ptr()


def test_the_spare_blocks_are_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "_spare", {})
    tensors = [buffers.empty(LARGE) for _ in range(9)]
    tensors.clear()
    assert len(buffers._spare) == buffers._MOST_SPARE // (4 * LARGE)
