"""The routes through Triton kernels."""
