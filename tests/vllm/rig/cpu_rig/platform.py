import gc
import os
from functools import partial

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # binding goes by the architecture
# vLLM collects garbage ten times in an engine's life. Over all the objects of its imports, each takes a second.
gc.collect = partial(lambda usual, generation=1: usual(generation), gc.collect)


class RigPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # or a C++ compiler would build the sampler's helpers

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # on x86 vLLM wants Triton for CPUs, and elsewhere it has a runner without

    @classmethod
    def import_kernels(cls):
        from cpu_rig import operators  # noqa: F401

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "cpu_rig.paged_attention.PagedBackend"
