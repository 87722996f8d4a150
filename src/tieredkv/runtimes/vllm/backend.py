"""The memory as one of vLLM's attention back ends. To the scheduler a page is a Mamba layer's state."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MambaSpec

from tieredkv.memory.program import Program
from tieredkv.memory.step import Projections
from tieredkv.runtimes.vllm.pages import Pager, Request
from tieredkv.torch import kernels, trial

NULL_PAGE = 0  # vLLM gives it to the made-up requests of a dummy run


def page_config(nbytes: int, config: Any) -> KVCacheLayerConfig:
    """Without the prefix cache one block covers any length."""
    caches = config.cache_config.enable_prefix_caching
    block = config.cache_config.mamba_block_size if caches else config.model_config.max_model_len
    spec = MambaSpec(block_size=block, shapes=((nbytes,),), dtypes=(torch.uint8,))
    return MambaManager.layer_config(spec, enable_prefix_caching=caches)


class TieredBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["TieredAttention"]:
        return TieredAttention

    @staticmethod
    def get_builder_cls() -> type["RequestsBuilder"]:
        return RequestsBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class RequestsBuilder(AttentionMetadataBuilder[list[Request]]):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> list[Request]:
        """A state is in the block of its last token. There are none in a dummy run."""
        step = common_attn_metadata
        counts = step.query_start_loc_cpu[: step.num_reqs + 1].diff().long()
        ends = step.seq_lens_cpu_upper_bound[: step.num_reqs].long()  # exact, since nothing is speculated
        blocks = (torch.stack([ends, ends - counts], 1) - 1).clamp(min=0) // self.kv_cache_spec.block_size
        pages = step.block_table_tensor.gather(1, blocks.to(self.device)).tolist()
        requests = []
        for row, (end, count, (page, source)) in enumerate(zip(ends.tolist(), counts.tolist(), pages, strict=True)):
            if count and page != NULL_PAGE:
                requests.append(Request(int(step.req_idx[row]), end - count, count, page, source))
        return requests


class TieredAttention(AttentionImpl[list[Request]]):
    def __init__(self, stock: Any, pager: Pager, layer: int, scratch_bytes: int) -> None:
        """`stock` is what it replaces."""
        self.num_heads, self.num_kv_heads, self.head_size = stock.num_heads, stock.num_kv_heads, stock.head_size
        self.scale, self.kv_cache_dtype = stock.scale, "auto"
        self._scoring = stock.scale, stock.logits_soft_cap or 0.0, getattr(stock, "sinks", None)
        self._pager, self._layer, self._scratch_bytes = pager, layer, scratch_bytes

    def try_kernels(self, programs: Iterable[Program], device: torch.device, dtype: torch.dtype) -> None:
        """Compare the kernels with the reference now, so that it is done before vLLM captures any CUDA graph."""
        nothing = torch.empty(0, dtype=dtype, device=device)
        inputs = Projections(nothing, nothing, nothing, *self._scoring)
        for program in programs:
            if kernels.prepared(program, self._layer, device.type):
                trial.passes(kernels.kernels_for(device.type), program, self._layer, inputs)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: list[Request] | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring how much memory a step takes
            query.new_empty(self._scratch_bytes, dtype=torch.uint8)
        if not attn_metadata:
            return output.zero_()
        pages, inputs = kv_cache.view(torch.uint8).flatten(1), Projections(query, key, value, *self._scoring)
        self._pager.attend(self._layer, attn_metadata, pages, inputs, output)
        return output
