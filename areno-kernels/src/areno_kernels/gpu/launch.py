"""The one door through which every Triton kernel is started."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        start(kernel, grid, arguments, constants)


def start(kernel: Any, grid: tuple[int, ...], arguments: Any, constants: dict[str, Any]) -> None:
    """Tests put a compiler or a simulated device here."""
    kernel[grid](*arguments, **constants)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, least: int = 1) -> int:
    """Up to a power of two, as Triton's tensors must be. A matrix product needs at least 16."""
    return max(least, 1 << (size - 1).bit_length())
