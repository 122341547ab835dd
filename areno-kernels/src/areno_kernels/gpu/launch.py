"""The one entry point through which every Triton kernel is launched."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        start(kernel, grid, arguments, constants)


def start(kernel: Any, grid: tuple[int, ...], arguments: Any, constants: dict[str, Any]) -> None:
    """Starts `kernel` on `grid`. Tests replace this with a compiler or a simulated device."""
    kernel[grid](*arguments, **constants)


def blocks(size: int, block: int) -> int:
    """Returns how many blocks of `block` elements cover `size` elements."""
    return -(-size // block)


def padded(size: int, least: int = 1) -> int:
    """Rounds `size` up to a power of two, as Triton's tensors require, and to at least `least`.

    A matrix product needs at least 16.
    """
    return max(least, 1 << (size - 1).bit_length())
