"""What changes in vLLM's config, and what in it is refused. This runs before any weight is loaded."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from tieredkv.errors import SpecError, UnsupportedError
from tieredkv.memory import spec as specs
from tieredkv.runtimes.vllm.plugin import OPTION

TESTED = "0.36.0"
SOURCE = "tieredkv_source"  # the checkpoint that transformers is to examine, if it is not the one that is served
PREFIX_BLOCK = 256  # tokens. The prefix cache copies a request's whole page at the end of each
_WORKERS = {
    "vllm.v1.worker.gpu_worker.Worker": f"{__package__}.worker.GpuWorker",
    "vllm.v1.worker.cpu_worker.CPUWorker": f"{__package__}.cpu_worker.CpuWorker",
}


def create_model_config(arguments: Any, usual: Callable[[], Any]) -> Any:
    """The model only ever sees position 0, so vLLM's check of a length against the trained one does not apply."""
    _require_tested()
    length = arguments.max_model_len
    if length is None or length < 1:
        return usual()
    try:
        arguments.max_model_len = None
        config = usual()
    finally:
        arguments.max_model_len = length
    config.max_model_len = config.original_max_model_len = length
    return config


def create_engine_config(arguments: Any, usual: Callable[[], Any]) -> Any:
    _require_tested()
    if not isinstance(spec := arguments.additional_config[OPTION], str):
        raise SpecError(f'the option {OPTION} takes a spec, such as "{specs.DEFAULT}", not {spec!r}')
    specs.parse(spec)
    _refuse(_unserved_arguments(arguments))
    arguments.async_scheduling = False
    # With it a request holds two pages, so half as many fit.
    arguments.enable_prefix_caching = bool(arguments.enable_prefix_caching)
    if arguments.enable_prefix_caching:
        arguments.block_size = arguments.mamba_block_size = arguments.block_size or PREFIX_BLOCK
    config = usual()
    _refuse(_unserved_config(config))
    config.parallel_config.worker_cls = _WORKERS[config.parallel_config.worker_cls]
    from tieredkv.runtimes.vllm import instructions  # not earlier, since another version of vLLM may lack its imports

    instructions.install()
    return config


def _require_tested() -> None:
    if (found := version("vllm")).partition("+")[0] != TESTED:
        raise UnsupportedError(f"tieredkv has not been tested with vLLM {found}: install vllm=={TESTED}")


def _refuse(features: dict[str, Any]) -> None:
    if found := [name for name, is_used in features.items() if is_used]:
        raise UnsupportedError(f"tieredkv does not work with {'; nor with '.join(found)}")


_SPECULATION = "speculative decoding, since a memory that has folded tokens cannot take them back"


def _unserved_arguments(given: Any) -> dict[str, Any]:
    """Those that vLLM would otherwise act on, or refuse for a reason of its own."""
    return {
        _SPECULATION: given.speculative_config,
        "--kv-cache-dtype: the spec's bits option sets the memory's formats": given.kv_cache_dtype != "auto",
        "--kv-transfer-config or --kv-offloading-size": given.kv_transfer_config or given.kv_offloading_size,
        "context parallelism": max(given.decode_context_parallel_size, given.prefill_context_parallel_size) > 1,
        "--enable-dbo or --ubatch-size, which cut a step in two": given.enable_dbo or given.ubatch_size > 1,
        "--async-scheduling, which takes back a step where a turn of streamed input ends": given.async_scheduling,
        "--hf-overrides or --hf-config-path: the memory goes by the checkpoint's own config": given.hf_overrides
        or given.hf_config_path,
        "--kv-sharing-fast-prefill": given.kv_sharing_fast_prefill,
        "--disable-sliding-window": given.disable_sliding_window,
    }


def _unserved_config(config: Any) -> dict[str, Any]:
    model, worker = config.model_config, config.parallel_config.worker_cls
    return {
        _SPECULATION: config.speculative_config,
        "a model that does not generate, or that has an encoder": model.runner_type != "generate"
        or model.is_encoder_decoder,
        "a hybrid or recurrent model, under vLLM": model.is_hybrid or model.is_attention_free,
        "latent attention (MLA)": model.use_mla,
        "images or sound: give --language-model-only": model.supports_multimodal_inputs,
        f"the worker {worker}": worker not in _WORKERS,
    }
