"""Ollama's own files whose weights llama.cpp cannot load as they are named, and their copies in the hub's form.

llama.cpp can be told other values for a header's keys (compat.py), but cannot leave a weight out or rename one. So
the weights for text are copied once into the cache folder. The user's file is only read.
"""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from tieredkv.atomic import DRAFT, replacing
from tieredkv.errors import InputError, UnsupportedError
from tieredkv.folders import cache_folder
from tieredkv.progress import progress_bar
from tieredkv.runtimes.gguf import metadata
from tieredkv.runtimes.gguf.metadata import Header

# How the names begin of the weights for images and audio, and of the heads that draft tokens.
_NOT_FOR_TEXT = re.compile(r"(v|a|s|mm|mtp|model\.vision_tower)\.")
_QWEN = {r"\.ssm_dt$": ".ssm_dt.bias"}
# For each architecture that is translated: patterns in Ollama's names of weights, and what llama.cpp has there.
_NAMES: dict[str, dict[str, str]] = {
    "gemma3": {},
    "gemma4": {r"ffn_gate_inp\.per_expert_scale$": "ffn_down_exps.scale"},
    "gptoss": {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
    "lfm2": {r"^output_norm\.": "token_embd_norm."},
    "mistral3": {},
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen3next"], _QWEN),
}
_CHUNK = 1 << 24


def needs_copy(header: Header) -> bool:
    return _in_hubs_form(header) != header


def copy_of(path: Path) -> Path:
    """Makes it if it is not there, or waits for the process that is making it."""
    from filelock import FileLock  # slow to import

    usual, source, status = _in_hubs_form(metadata.read(path)), path.resolve(), path.stat()
    key = repr((status.st_size, status.st_mtime_ns, usual)).encode()
    folder = cache_folder() / "translated" / hashlib.sha256(os.fsencode(source)).hexdigest()[:32]
    copy = folder / f"{hashlib.sha256(key).hexdigest()[:16]}.gguf"
    if not copy.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):
                if not copy.exists():
                    (folder / "source").write_bytes(os.fsencode(source))
                    _remove_stale(folder)
                    _write(copy, usual, source)
        except OSError as error:
            size = sum(weight.nbytes for weight in usual.weights) / 2**30
            raise InputError(
                f"{path} is in Ollama's own form, and its {size:.1f} GiB of weights for text cannot be copied to "
                f"{folder.parent}: {error.strerror}; TIEREDKV_CACHE chooses another folder"
            ) from None
    return copy


def _in_hubs_form(header: Header) -> Header:
    """Each weight keeps its place in the source."""
    values, name = dict(header.values), str(header.values.get("general.architecture"))
    if name not in _NAMES:
        return header
    weights = [weight for weight in header.weights if not _NOT_FOR_TEXT.match(weight.name)]
    taken = {weight.name for weight in weights}
    for pattern, usual in _NAMES[name].items():
        for at, weight in enumerate(weights):
            if (renamed := re.sub(pattern, usual, weight.name)) not in taken:
                weights[at] = weight._replace(name=renamed)
    rows = {weight.name: weight.shape[1] for weight in weights}

    if name == "gemma3" and "token_embd.weight" in rows:  # Ollama lists tokens for images that have no embedding
        for key in (f"tokenizer.ggml.{each}" for each in ("tokens", "scores", "token_type")):
            if isinstance(values.get(key), list):
                values[key] = values[key][: rows["token_embd.weight"]]
    elif name == "gptoss":
        values = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in values.items()}
        values |= {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}
        values.setdefault("gpt-oss.rope.scaling.type", "yarn")
        values.setdefault("gpt-oss.expert_feed_forward_length", rows.get("blk.0.ffn_gate_exps.weight", 0))
    elif name == "lfm2" and weights != header.weights:
        values |= {"tokenizer.ggml.pre": "lfm2", "lfm2.feed_forward_length": rows.get("blk.0.ffn_gate.weight", 0)}
    elif _NAMES[name] is _QWEN and weights != header.weights:
        if values.get(f"{name}.ssm.v_head_reordered") is False and name != "qwen3next":
            raise UnsupportedError(f"this {name} file has its heads in an order that llama.cpp does not read")
        if isinstance(heads := values.get(f"{name}.attention.head_count_kv"), list):  # 0 for a recurrent layer
            values[f"{name}.attention.recurrent_layers"] = [not count for count in heads]
            values[f"{name}.attention.head_count_kv"] = max(heads, default=0)
        if isinstance(sections := values.get(f"{name}.rope.dimension_sections"), list):
            values[f"{name}.rope.dimension_sections"] = [*sections, 0][:4]
    return Header(values, weights)


def _remove_stale(own: Path) -> None:
    """The copies of files that are gone, and the earlier or unfinished ones in the folder `own`."""
    for record in own.parent.glob("*/source"):
        with suppress(OSError):
            if record.parent == own:
                for earlier in [*own.glob("*.gguf"), *own.glob(f"*{DRAFT}")]:
                    earlier.unlink()
            elif not Path(os.fsdecode(record.read_bytes())).exists():
                shutil.rmtree(record.parent)


def _write(path: Path, header: Header, source: Path) -> None:
    with replacing(path) as out, source.open("rb") as file, progress_bar() as bar:
        out.write(metadata.encoded(header))
        for weight in bar.track(header.weights, description="Copying the weights into llama.cpp's form, once"):
            file.seek(weight.start)
            for done in range(0, weight.nbytes, _CHUNK):
                out.write(file.read(min(_CHUNK, weight.nbytes - done)))
            out.write(bytes(-weight.nbytes % metadata.ALIGNMENT))
