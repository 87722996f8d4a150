"""A model's fast tokenizer, from transformers' own files or from mistral-common's."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from transformers import AutoTokenizer

from tieredkv.errors import UnsupportedError

TEKKEN = "tekken.json"


def load_tokenizer(source: str, options: dict[str, Any]) -> Any:
    """`source` and `options` are those of `from_pretrained`."""

    def found(name: str) -> Path | None:
        if Path(source).is_dir():
            return Path(source, name) if Path(source, name).is_file() else None
        with suppress(errors.EntryNotFoundError):
            revision, local = options["revision"], options["local_files_only"]
            return Path(hf_hub_download(source, name, revision=revision, local_files_only=local))
        return None

    if found("tokenizer_config.json") or found("tokenizer.json") or not (tekken := found(TEKKEN)):
        # Where mistral-common is installed, transformers would rather give its tokenizer, which is not a fast one.
        return AutoTokenizer.from_pretrained(source, mistral_format=False, **options)
    found("chat_template.jinja") or found("chat_template.json")  # transformers looks for them beside it
    return _converted(source, tekken)


def _converted(source: str, tekken: Path) -> Any:
    """AutoTokenizer would convert it too, but with no special tokens and no chat template."""
    try:
        from transformers.integrations.mistral import convert_tekken_tokenizer
    except ImportError:
        raise UnsupportedError(f"{source} has only a {TEKKEN} tokenizer: upgrade transformers to read it") from None
    try:
        tokenizer: Any = convert_tekken_tokenizer(str(tekken))
    except ImportError:
        raise UnsupportedError(
            f"the {TEKKEN} of {source} does not name its special tokens: `pip install mistral-common`, which knows them"
        ) from None
    tokenizer.name_or_path, tokenizer.add_bos_token = source, True  # as mistral-common begins every text
    return tokenizer
