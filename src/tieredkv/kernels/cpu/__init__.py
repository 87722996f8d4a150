"""Threaded Numba kernels. One job is one KV head of one sequence, taken through all of a call's tokens."""
