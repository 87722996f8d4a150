"""The block step for an NVIDIA GPU, in Triton. docs/gpu.md says what it serves and where it has run."""
