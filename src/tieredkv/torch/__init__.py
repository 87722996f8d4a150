"""The memory under PyTorch: the reference that defines every step, gradients, and the Triton kernels."""
