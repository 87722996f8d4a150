"""What an adapter's folder brings beside its weights: a tokenizer or parts of one, and more tokens."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import safe_open
from transformers import AutoTokenizer

from tieredkv import tuned
from tieredkv.errors import InputError

WEIGHTS = "adapter_model.safetensors"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEMPLATE = "chat_template.jinja"
_PARTS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", _TEMPLATE)
# All that is read of one, beside peft's config.
FILES = (WEIGHTS, *_VOCABULARIES, "merges.txt", *_PARTS, "generation_config.json", tuned.FILE, tuned.SCORER)


def base_of(config: Any) -> tuple[str, str | None]:
    """The name and the revision of the model that peft's `config` is for."""
    if not (base := config.base_model_name_or_path):
        raise InputError("it names no base model")
    # Unsloth has used this field to sign its adapters.
    return base, None if Path(base).is_dir() or config.revision in ("", "unsloth") else config.revision


def tokenizer_of(folder: Path, base: Any, config: Any, **options: Any) -> Any:
    """The folder's own tokenizer. What it lacks comes from `base`, that of the model with this `config`."""
    options |= {"config": config, "trust_remote_code": False, "local_files_only": True}
    if any((folder / name).is_file() for name in _VOCABULARIES):
        own = AutoTokenizer.from_pretrained(folder, **options)
    elif parts := [folder / name for name in _PARTS if (folder / name).is_file()]:
        with TemporaryDirectory() as mixed:
            base.save_pretrained(mixed)
            Path(mixed, _TEMPLATE).unlink(missing_ok=True)  # it would win over one in the folder's config
            for part in parts:
                shutil.copy(part, mixed)
            own = AutoTokenizer.from_pretrained(mixed, **options)
        own.name_or_path = str(folder)
    else:
        return base
    own.chat_template = own.chat_template or base.chat_template
    return own


def fit_embeddings(folder: Path, model: Any) -> None:
    """Give `model` as many embeddings as the adapter saved, if it saved any."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    endings = tuple(f"{name}.{inner}weight" for inner in ("", "base_layer."))
    with safe_open(folder / WEIGHTS, "pt") as file:
        sizes = [file.get_slice(key).get_shape()[0] for key in file.keys() if key.endswith(endings)]  # noqa: SIM118
    if sizes and sizes[0] != embeddings.num_embeddings:
        model.resize_token_embeddings(sizes[0], mean_resizing=False)
