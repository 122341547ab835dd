"""C++ kernels in fp32. A row's bits never depend on its batch."""
