"""Captures decode steps as CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

from areno.plugin import ArenoError


class CudaGraphs:
    """A `CudaGraphs` captures decode steps into graphs that share one memory pool.

    Sharing is safe as long as each result is read before the next step runs.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # The graphs of one stream share a cuBLAS workspace, which freeing any of them frees. So
        # these graphs, which end together, have a stream that no others use (pytorch#193402).
        self._stream = torch.cuda.Stream()

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        # Capturing executes nothing, so this eager run gives the result, and compiles the kernels.
        result, graph = step(), torch.cuda.CUDAGraph()
        try:
            # Other threads, such as NCCL's watchdog, may use the GPU meanwhile.
            with torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            ):
                output = step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ArenoError(
                f"No CUDA graph could be made ({error}). Give --eager-decode."
            ) from error

        def replay() -> Tensor:
            graph.replay()
            return output

        return result, replay
