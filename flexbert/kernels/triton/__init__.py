"""Our Triton kernels. Each module lists its `candidates` for autotuning."""
