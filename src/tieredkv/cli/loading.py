"""A model and its tokenizer, from the hub or a folder."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.errors import InputError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def load_model(
    name: str | None, device: str | None = None, dtype: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Takes the options as given, None for a default. Reads only safetensors weights, and runs no code of the model's."""
    source = _locate(name or DEFAULT_MODEL)
    target = _device(device)

    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_verbosity_error()
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype or ("float32" if target.type == "cpu" else "auto"),
            use_safetensors=True,
            trust_remote_code=False,
        ).to(target)
    except Exception as error:
        raise InputError(f"cannot load the model {source}: {_first_line(error)}") from None
    return model.eval(), tokenizer


def _locate(name: str) -> str:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _device(name: str | None) -> torch.device:
    import torch

    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # each backend has its own way to say that it is missing
        raise InputError(f"cannot use the device {name}: {_first_line(error)}") from None
    return torch.device(name)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
