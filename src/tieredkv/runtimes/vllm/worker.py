"""vLLM's worker, with our memory in place of the paged cache once the model is loaded."""

from functools import partial
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config
from vllm.distributed import get_tp_group, get_world_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.worker.gpu_worker import Worker

from tieredkv.errors import TieredKVError, UnsupportedError
from tieredkv.memory.layout import UNLIMITED
from tieredkv.memory.policies.adaptive import PACKED_BLOCK
from tieredkv.runtimes.vllm.backend import TieredAttention, TieredBackend, page_config
from tieredkv.runtimes.vllm.blueprint import Blueprint, blueprint_of
from tieredkv.runtimes.vllm.config import SOURCE
from tieredkv.runtimes.vllm.instructions import instruction_tokens
from tieredkv.runtimes.vllm.pages import Pager
from tieredkv.runtimes.vllm.parts import Parts, Place
from tieredkv.runtimes.vllm.plugin import OPTION
from tieredkv.sizes import readable

KERNEL_SCRATCH = 512 << 20  # bytes, besides what grows with a step's tokens
STAGED = 8  # bytes that the kernels hold for each number of a step's queries and keys
_log = init_logger("vllm.tieredkv")


class Tiering:
    """To be mixed into a worker."""

    vllm_config: Any
    model_runner: Any
    device: torch.device

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        config, runner, pool = self.vllm_config, self.model_runner, self._pool_bytes()
        blueprint = _blueprint(config, pool)
        layers = sorted(get_layers_from_vllm_config(config, Attention).values(), key=_index)
        own = _place(config, layers, blueprint)
        parts = Parts(blueprint, _from_all_workers(own), own)
        pager, scratch = Pager(parts.extremes[0].shapes), scratch_bytes(config, parts, pool)
        _take_over_attention(layers, pager, parts.page_bytes, scratch)
        programs = [program for part in parts.extremes for program in (part.opening, part.packed)]
        for layer in layers:
            layer.impl.try_kernels(programs, self.device, config.model_config.dtype)
        _pin_instructions(runner, pager, parts)
        _run_at_position_zero(runner, self.device)
        _allow_steps_without_requests(runner)
        if get_world_group().is_first_rank:
            _log.info("tieredkv: %s", _summary(blueprint, parts, scratch))

    def allowed_bytes(self) -> int:
        """What `--gpu-memory-utilization` lets this worker take."""
        raise NotImplementedError

    def _pool_bytes(self) -> int:
        """What this worker's pages will get. vLLM measures that only later, once their size is fixed.

        So unless it was given, it is taken as half of what the weights leave. The other half can go to scratch.
        """
        if given := self.vllm_config.cache_config.kv_cache_memory_bytes:
            return given
        return max(0, self.allowed_bytes() - self.model_runner.model_memory_usage - KERNEL_SCRATCH) // 2


class GpuWorker(Tiering, Worker):
    def allowed_bytes(self) -> int:
        return self.requested_memory


def _from_all_workers(value: Any) -> list[Any]:
    values = [None] * get_world_group().world_size
    torch.distributed.all_gather_object(values, value, get_world_group().cpu_group)
    return values


def _blueprint(config: Any, pool_bytes: int) -> Blueprint:
    """All workers must agree, which calibrations and budgets of their own might not."""
    world, model, options = get_world_group(), config.model_config, config.additional_config
    all_heads = model.get_total_num_hidden_layers() * model.get_total_num_kv_heads()
    own_heads = model.get_num_layers(config.parallel_config) * model.get_num_kv_heads(config.parallel_config)
    pages = 2 if config.cache_config.enable_prefix_caching else 1  # of a request
    # The pool as if one device held the whole model. The worker with the least room for its heads sets it.
    pool_bytes = min(_from_all_workers(int(pool_bytes * all_heads // (own_heads * pages))))
    found: Any = None
    if world.is_first_rank:
        name, revision = (options[SOURCE], None) if SOURCE in options else (model.model, model.revision)
        dtype = str(model.dtype).removeprefix("torch.")
        _log.info("Examining %s on the CPU. A model with no scorer is also calibrated, the first time.", name)
        try:
            found = blueprint_of(name, revision, dtype, options[OPTION], pool_bytes, model.max_model_len)
        except TieredKVError as error:
            found = error
    if isinstance(found := world.broadcast_object(found), TieredKVError):
        raise found
    return found


def _place(config: Any, layers: list[Attention], blueprint: Blueprint) -> Place:
    indices, total = range(_index(layers[0]), _index(layers[-1]) + 1), config.model_config.get_total_num_hidden_layers()
    if list(map(_index, layers)) != list(indices) or total != len(blueprint.architecture.shapes):
        raise UnsupportedError("vLLM's model does not have one attention layer for each that transformers' has")
    return Place(indices, get_tp_group().rank_in_group, get_tp_group().world_size)


def _summary(blueprint: Blueprint, parts: Parts, scratch: int) -> str:
    memory = blueprint.memory()
    exact = f"{memory.exact_tokens:,} tokens" if memory.exact_tokens < UNLIMITED else "the whole sliding window"
    on_top = f", the first {parts.reserve:,} on top of the budget" if parts.reserve else ""
    return (
        f"{memory.policy} keeps {exact} exact. It pins up to {parts.most_pins:,} tokens of instructions{on_top}. "
        f"On each worker a request's page takes {readable(parts.page_bytes)}, and scratch {readable(scratch)}."
    )


def _take_over_attention(layers: list[Attention], pager: Pager, page_bytes: int, scratch: int) -> None:
    """The first layer asks for the page. The others share it, as layers of a model can share a cache."""
    for number, (layer, shape) in enumerate(zip(layers, pager.shapes, strict=True)):
        window = layer.sliding_window if (layer.sliding_window or UNLIMITED) < shape.trained_length else UNLIMITED
        found = layer.num_kv_heads, layer.num_heads, layer.head_size, window, layer.kv_sharing_target_layer_name
        if found != (shape.heads, shape.heads * shape.group, shape.width, shape.window, None):
            raise UnsupportedError(f"{layer.layer_name} differs from transformers' layer, or shares another's cache")
        layer.impl, layer.attn_backend = TieredAttention(layer.impl, pager, number, scratch), TieredBackend
        layer.get_kv_cache_config, layer.query_quant = partial(page_config, page_bytes), None
        layer.kv_sharing_target_layer_name = layers[0].layer_name if number else None


def scratch_bytes(config: Any, parts: Parts, pool_bytes: int) -> int:
    """The most that a step needs beside the pages. vLLM cannot measure it, since its dummy requests have none."""
    scheduler, cache, shapes = config.scheduler_config, config.cache_config, parts.extremes[0].shapes
    tokens, chunk = scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold
    staged = STAGED * tokens * max(shape.heads * (shape.group + 1) * shape.width for shape in shapes)
    limits = [part.opening.repack_at for part in parts.extremes if part.opening.repack_at < UNLIMITED]
    if not limits:
        return KERNEL_SCRATCH + staged + parts.page_bytes  # a new request's page is first made beside the pool
    # A prompt that passes its repack has a second arena until the step ends. It began at 0 or at a cached state, or
    # an earlier step cut it short: by the limit on a chunk, or as its last prompt. Answers take turns with one more.
    positions = range(min(limits), max(limits) + 1, PACKED_BLOCK)  # of the repack, which moves with the pins
    fewest = 1 + min(at % cache.mamba_block_size if cache.enable_prefix_caching else at for at in positions)
    repacks = tokens // fewest + (chunk and tokens // chunk) + 2
    running = min(scheduler.max_num_seqs, 1 + pool_bytes // parts.page_bytes)
    return KERNEL_SCRATCH + staged + min(repacks, running) * parts.page_bytes


def _pin_instructions(runner: Any, pager: Pager, parts: Parts) -> None:
    """vLLM adds a request to every worker when it begins, and again when it comes back from preemption."""
    usual = runner.model_state.add_request

    def add_request(slot: int, request: Any) -> None:
        usual(slot, request)
        tokens = instruction_tokens(request)
        pager.parts[slot] = parts.part_for(tokens)
        if tokens > parts.most_pins:
            _log.warning_once(
                "tieredkv: a request's instructions are longer than the %s tokens that a page can pin, "
                "so only their first %s stay exact. A larger budget pins more, up to the trained length.",
                parts.most_pins,
                parts.most_pins // 2,
            )

    runner.model_state.add_request = add_request


def _index(layer: Attention) -> int:
    return extract_layer_index(layer.layer_name)


def _run_at_position_zero(runner: Any, device: torch.device) -> None:
    """There RoPE rotates nothing, which leaves that to the memory. A CUDA graph needs one buffer for all steps."""
    state, zeros = runner.model_state, torch.zeros(runner.max_num_tokens, dtype=torch.long, device=device)
    if state.rope_state is not None:
        raise UnsupportedError("tieredkv does not work with positions of several dimensions (M-RoPE), under vLLM")
    state.prepare_inputs = lambda batch, requests: {"positions": zeros[: len(batch.positions)]}
    state.prepare_dummy_inputs = lambda requests, tokens: {"positions": zeros[:tokens]}


def _allow_steps_without_requests(runner: Any) -> None:
    """To tune FlashInfer, vLLM runs a step that leaves out Mamba layers. Attention takes None for that, and not {}."""
    usual = runner.model_state.prepare_attn
    runner.model_state.prepare_attn = lambda *args, **kwargs: usual(*args, **kwargs) or None
