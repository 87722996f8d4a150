"""Numba kernels. One job is one KV head of one row, taken through all of a step's tokens."""
