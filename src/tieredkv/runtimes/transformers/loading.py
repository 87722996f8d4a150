"""A transformers model and its tokenizer, from the hub or a folder."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging as transformers_logging

from tieredkv import calibrations, tuned
from tieredkv.errors import InputError, UnsupportedError, require_extra
from tieredkv.memory.architecture import checked_length
from tieredkv.runtimes import revisions
from tieredkv.runtimes.sizing import scorer_of
from tieredkv.runtimes.transformers import adapter_folders, adapters, hub, precision
from tieredkv.runtimes.transformers.attachment import lend_calibration
from tieredkv.runtimes.transformers.families import describe, require_possible
from tieredkv.runtimes.transformers.hub import first_line
from tieredkv.runtimes.transformers.runtime import TransformersRuntime
from tieredkv.runtimes.transformers.tokenizer_files import load_tokenizer
from tieredkv.runtimes.transformers.versions import require_supported

AUTO = "auto"  # accelerate spreads the layers over the GPUs, and then main memory
Loaded = tuple[Any, Any]  # a model and its tokenizer


def load_model(
    name: str,
    device: str | None,
    dtype: str | None,
    trained_length: int | None = None,
    allow_bfloat16: bool = False,
    revision: str | None = None,
) -> Loaded:
    """Reads only safetensors, and runs no code of the model's.

    With no `dtype` an accelerator takes the checkpoint's, and a CPU float32 or, if allowed and faster, bfloat16.
    """
    require_supported()
    checked_length(trained_length)
    name, revision = revisions.split(name, revision)
    if Path(name).is_dir():
        revisions.require_none(name, revision)
        # A state file records this name, and may be resumed from another folder.
        model, tokenizer = _load_folder(Path(name).resolve(), device, dtype, allow_bfloat16)
    else:
        model, tokenizer = _load_from_hub(name, revision, device, dtype, allow_bfloat16)
    if trained_length is not None:
        model.config.trained_length = trained_length
    return model, tokenizer


def load_runtime(
    name: str,
    device: str | None,
    dtype: str | None,
    trained_length: int | None,
    allow_bfloat16: bool,
    revision: str | None = None,
) -> TransformersRuntime:
    """With no `dtype`, a CPU goes by the float32 calibration in either type: that is the one `calibrate` keeps."""
    model, tokenizer = load_model(name, device, dtype, trained_length, allow_bfloat16, revision)
    is_narrowed = dtype is None and model.dtype == torch.bfloat16 and _device(device).startswith("cpu")
    return TransformersRuntime(model, tokenizer, precision.float32_calibration(model) if is_narrowed else None)


def folder_of(name: str, revision: str | None) -> Path | None:
    """Where a tuned model or an adapter has its files. None for a whole model on the hub."""
    name, revision = revisions.split(name, revision)
    return Path(name) if Path(name).is_dir() else hub.adapter_folder(name, revision)


def _load_from_hub(
    name: str, revision: str | None, device: str | None, dtype: str | None, allow_bfloat16: bool
) -> Loaded:
    """A revision is resolved once, so that every file is of one commit, and the config's name then has that commit."""
    if folder := hub.adapter_folder(name, revision):
        return _load_folder(folder, device, dtype, allow_bfloat16, revisions.pinned(name, revision and folder.name))
    if folder := hub.cached(name, hub.CONFIG, revision):
        target = _device(device)
        with suppress(InputError):  # the download may have stopped half way
            return _load(name, target, dtype, allow_bfloat16, local=True, commit=revision and folder.name)
        hub.has_file(name, hub.CONFIG, revision)
    commit = revision and hub.download(name, hub.CONFIG, revision).name
    return _load(name, _device(device), dtype, allow_bfloat16, local=False, commit=commit)


def _load_folder(folder: Path, device: str | None, dtype: str | None, allow_bfloat16: bool, name: str = "") -> Loaded:
    record = tuned.read(folder)
    if (folder / tuned.ADAPTER_CONFIG).is_file():
        model, tokenizer = _load_adapter(folder, name or str(folder), device, dtype)
    elif (folder / "config.json").is_file():
        model, tokenizer = _load(str(folder), _device(device), dtype, allow_bfloat16 and not record, local=True)
    else:
        raise InputError(f"the folder {folder} holds no model: it has no config.json")
    lend_calibration(model, folder)
    return model, tokenizer


def _load_adapter(folder: Path, name: str, device: str | None, dtype: str | None) -> Loaded:
    require_extra("tune", "peft")

    import peft

    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        adapters.require_served(config)
        if not (folder / adapter_folders.WEIGHTS).is_file():  # peft would unpickle a .bin
            raise InputError(f"it has no {adapter_folders.WEIGHTS}")
        base, revision = adapter_folders.base_of(config)
        if Path(folder_of(base, revision) or base, tuned.ADAPTER_CONFIG).is_file():
            raise InputError("its base model is an adapter too")
        model, usual = load_model(base, device, dtype, revision=revision)
        scorer = scorer_of(describe(model))  # merging would hide the checkpoint
        tokenizer = adapter_folders.tokenizer_of(folder, usual, model.config)
        adapter_folders.fit_embeddings(folder, model)
        if len(tokenizer) > max(len(usual), model.config.get_text_config().vocab_size):
            raise InputError(f"its tokenizer has {len(tokenizer):,} tokens, and it has no embeddings for the new ones")
        if (folder / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        adapted: Any = peft.PeftModel.from_pretrained(model, folder)
        # Merged into 16-bit weights, much of a small change would be rounded away.
        model = adapted.merge_and_unload() if model.dtype == torch.float32 else adapted.get_base_model()
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot load the adapter {name}: {error}") from None
    except Exception as error:  # a damaged file raises whatever its parser does
        raise InputError(f"cannot load the adapter {name}: {first_line(error)}") from None
    model.name_or_path, model.config.name_or_path = str(folder), name  # by the first, `tune` knows an adapter
    calibrations.inherit(describe(model).fingerprint, calibrations.Inheritance(scorer))
    return model.eval(), tokenizer


def _load(
    source: str, device: str, dtype: str | None, allow_bfloat16: bool, local: bool, commit: str | None = None
) -> Loaded:
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    if not local and sys.stderr.isatty():
        enable_progress_bars()

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": local, "revision": commit}
    try:
        config = AutoConfig.from_pretrained(source, **options)
        require_possible(config)  # refuses it before any weight is fetched
        if dtype is None and device.startswith("cpu"):  # most have no fast 16-bit arithmetic
            dtype = "bfloat16" if allow_bfloat16 and precision.suits_bfloat16(config) else "float32"
        # Quantised weights must be loaded where they will stay.
        is_quantised = hasattr(config, "quantization_config")
        placing = {"device_map": device} if device == AUTO or is_quantised else {}
        loaded: Any = _model_class(config).from_pretrained(
            source, dtype=dtype or "auto", use_safetensors=True, output_loading_info=True, **options, **placing
        )
        model, report = loaded
        tokenizer = load_tokenizer(source, options)
        model = (model if placing else model.to(device)).eval()
    except UnsupportedError:
        raise
    except Exception as error:  # a damaged file raises whatever its parser does
        raise InputError(f"cannot load the model {source}: {first_line(error)}") from None
    # transformers makes up both rather than fail.
    if report["missing_keys"]:
        raise InputError(f"cannot load the model {source}: its weights lack {min(report['missing_keys'])}")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"cannot load the model {source}: its tokenizer files are missing")
    model.config.name_or_path = revisions.pinned(source, commit)  # peft takes the model's own, which stays bare
    return model, tokenizer


def _model_class(config: Any) -> Any:
    """Some checkpoints that also read images, such as Ministral 3's, have no class for their text alone."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return AutoModelForCausalLM


def _device(name: str | None) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == AUTO and accelerator and accelerator.type != "mps":  # a Mac's GPU adds no memory to spread over
        require_extra("auto", "accelerate")
        return AUTO
    if name is None or name == AUTO:
        # Any other accelerator runs the PyTorch reference, whose time goes in Python.
        return str(accelerator) if accelerator and accelerator.type == "cuda" else "cpu"
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # each backend has its own way to say that it is missing
        raise InputError(f"cannot use the device {name}: {first_line(error).partition('. ')[0]}") from None
    return name
