"""Our Triton kernels. Each module has its reference one level up, and lists its `variants` for the race."""
