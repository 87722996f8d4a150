"""A model and its tokenizer, from the hub or a folder."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tieredkv import calibrations, tuned
from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.errors import InputError, UnsupportedError, require_extra
from tieredkv.folders import cache_folder

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

AUTO = "auto"  # accelerate spreads the layers over the GPUs, and then main memory


def load_model(
    name: str | None, device: str | None = None, dtype: str | None = None, trained_length: int | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Takes the options as given, None for a default. Reads only safetensors, and runs no code of the model's."""
    from tieredkv.runtimes.hf.families import checked_length
    from tieredkv.runtimes.hf.versions import require_supported

    require_supported()
    checked_length(trained_length)
    model, tokenizer = _load_named(name or DEFAULT_MODEL, device, dtype)
    if trained_length is not None:
        model.config.trained_length = trained_length
    return model, tokenizer


def _load_named(name: str, device: str | None, dtype: str | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        # A state file records this name, and may be resumed from another folder.
        return _load_folder(Path(name).resolve(), device, dtype)

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    _check_name(name)
    if isinstance(try_to_load_from_cache(name, "config.json"), str):
        target = _device(device)
        with suppress(InputError):  # the download may have stopped half way
            return _load(name, target, dtype, local=True)
    _check_on_hub(name)
    return _load(name, _device(device), dtype, local=False)


def tuned_memory(model: str | None) -> str | None:
    """The memory that a model was tuned with, if it was."""
    record = tuned.read(model) if model else None
    return record.memory if record else None


def chosen_memory(memory: str | None, model: str | None) -> str:
    """The spec that `--memory` and `--model` come to, checked and in its short form."""
    from tieredkv import spec

    return str(spec.parse((tuned_memory(model) or spec.DEFAULT) if memory is None else memory))


def keep_compiled_code() -> None:
    """Call it before torch is imported. Its own choice of folder is a temporary one, which a restart empties."""
    folder = cache_folder() / "compiled"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))


def _load_folder(
    folder: Path, device: str | None, dtype: str | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if (folder / tuned.ADAPTER_CONFIG).is_file():
        model, tokenizer = _load_adapter(folder, device, dtype)
    elif (folder / "config.json").is_file():
        model, tokenizer = _load(str(folder), _device(device), dtype, local=True)
    else:
        raise InputError(f"the folder {folder} holds no model: it has no config.json")
    if (record := tuned.read(folder)) and record.calibration:
        from tieredkv.runtimes.hf.families import describe

        calibrations.inherit(describe(model).fingerprint, record.calibration)
    return model, tokenizer


def _load_adapter(folder: Path, device: str | None, dtype: str | None) -> tuple[Any, PreTrainedTokenizerBase]:
    require_extra("tune", "peft")

    import peft
    import torch
    from transformers import GenerationConfig

    from tieredkv.runtimes.hf import adapter_folders, adapters

    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        adapters.require_served(config)
        base = config.base_model_name_or_path
        if not (folder / adapter_folders.WEIGHTS).is_file():  # peft would unpickle a .bin
            raise InputError(f"it has no {adapter_folders.WEIGHTS}")
        if not base or Path(base, tuned.ADAPTER_CONFIG).is_file():
            raise InputError("it names no base model, or one that is an adapter too")
        model, usual = load_model(base, device, dtype)
        tokenizer = adapter_folders.tokenizer_of(folder, usual, model.config)
        adapter_folders.fit_embeddings(folder, model)
        if len(tokenizer) > max(len(usual), model.config.vocab_size):
            raise InputError(f"its tokenizer has {len(tokenizer):,} tokens, and it has no embeddings for the new ones")
        if (folder / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        adapted: Any = peft.PeftModel.from_pretrained(model, folder)
        # Merged into 16-bit weights, much of a small change would be rounded away.
        model = adapted.merge_and_unload() if model.dtype == torch.float32 else adapted.get_base_model()
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot load the adapter {folder}: {error}") from None
    except Exception as error:  # a damaged file raises whatever its parser does
        raise InputError(f"cannot load the adapter {folder}: {_first_line(error)}") from None
    model.name_or_path = model.config.name_or_path = str(folder)
    return model.eval(), tokenizer


def _check_name(name: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        raise InputError(f"unknown model {name}: it is neither a folder nor a name on the hub") from None


def _check_on_hub(name: str) -> None:
    """One request with no retries: left to itself, transformers takes minutes to find that there is no network."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except errors.GatedRepoError:
        raise InputError(f"the model {name} is gated: accept its terms on the hub, then run `hf auth login`") from None
    except Exception as error:  # the hub's HTTP library, and so its errors, differ between versions
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise InputError(f"unknown model {name}: no such folder, and the hub has none that you can read") from None
        raise InputError(f"{name} is not downloaded, and the hub cannot be reached: {_first_line(error)}") from None


def _load(source: str, device: str, dtype: str | None, local: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    from huggingface_hub.utils import enable_progress_bars
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging as transformers_logging

    from tieredkv.runtimes.hf.families import family_of

    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    if not local and sys.stderr.isatty():
        enable_progress_bars()

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": local}
    # Most processors have no fast 16-bit arithmetic.
    dtype = dtype or ("float32" if device.startswith("cpu") else "auto")
    try:
        config = AutoConfig.from_pretrained(source, **options)
        family_of(config)  # refuses it before any weight is fetched
        # Quantised weights must be loaded where they will stay.
        is_quantised = hasattr(config, "quantization_config")
        placing = {"device_map": device} if device == AUTO or is_quantised else {}
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, use_safetensors=True, output_loading_info=True, **options, **placing
        )
        model, report = loaded
        tokenizer = AutoTokenizer.from_pretrained(source, **options)
        model = (model if placing else model.to(device)).eval()
    except UnsupportedError:
        raise
    except Exception as error:  # a damaged file raises whatever its parser does
        raise InputError(f"cannot load the model {source}: {_first_line(error)}") from None
    # transformers makes up both rather than fail.
    if report["missing_keys"]:
        raise InputError(f"cannot load the model {source}: its weights lack {min(report['missing_keys'])}")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"cannot load the model {source}: its tokenizer files are missing")
    return model, tokenizer


def _device(name: str | None) -> str:
    import torch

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
        raise InputError(f"cannot use the device {name}: {_first_line(error).partition('. ')[0]}") from None
    return name


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
