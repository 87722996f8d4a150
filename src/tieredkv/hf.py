"""The released path of `tieredkv.runtimes.hf`."""

from tieredkv.runtimes.hf import *  # noqa: F403
