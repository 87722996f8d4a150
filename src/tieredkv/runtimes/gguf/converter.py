"""Converts a Llama model in safetensors to a GGUF file at Q8_0, without torch. It holds one tensor at a time."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16, in which safetensors returns most weights)
import numpy as np
from safetensors import safe_open
from tokenizers import Tokenizer

from tieredkv.atomic import replacing
from tieredkv.progress import progress_bar
from tieredkv.runtimes.gguf.pretokenizers import IGNORE_MERGES
from tieredkv.runtimes.gguf.vocabulary import PROBE, byte_level_splitter

Config = dict[str, Any]  # config.json
Type = gguf.GGMLQuantizationType

_PRE_TOKENIZERS = ("smollm", "gpt-2", "llama-bpe")  # llama.cpp's names for those that Llama models use
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<pad>|<mask>")  # llama.cpp's converter marks these, if the model does not


def can_convert(folder: Path) -> bool:
    """Whether this is a plain Llama with a byte-level BPE. It reads config.json and tokenizer.json, and no weights."""
    if not (folder / "config.json").is_file() or not (folder / "tokenizer.json").is_file():
        return False
    config = json.loads((folder / "config.json").read_bytes())
    return (
        config.get("architectures") == ["LlamaForCausalLM"]
        and config.get("hidden_act", "silu") == "silu"
        and not any(map(config.get, ("attention_bias", "mlp_bias", "quantization_config", "rope_scaling")))
        and _rope(config).get("rope_type", "default") == "default"
        and _pre_tokenizer(Tokenizer.from_file(str(folder / "tokenizer.json"))) is not None
    )


def convert(folder: Path, out: Path, name: str) -> None:
    """`out` appears only once it is whole."""
    config = json.loads((folder / "config.json").read_bytes())
    files, shapes = {}, {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "numpy") as file:
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                if not key.endswith("inv_freq"):
                    files[key], shapes[key] = path, file.get_slice(key).get_shape()
    if not files:
        raise ValueError("it has no weights in safetensors")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with replacing(out) as draft, progress_bar() as bar:
        writer = gguf.GGUFWriter(draft.name, "llama")
        gguf.Metadata.load(model_path=folder, model_name=name).set_gguf_meta_model(writer)  # with sampling defaults
        _add_options(writer, config)
        _add_vocabulary(writer, folder, config["vocab_size"])
        for key, shape in shapes.items():
            kind = _type_of(shape)
            nbytes = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
            writer.add_tensor_info(f"{names[key.removesuffix('.weight')]}.weight", shape, np.dtype("f4"), nbytes, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for key in bar.track(files, description=f"Converting {name} for llama.cpp, once"):
                with safe_open(files[key], "numpy") as file:
                    weight = file.get_tensor(key).astype(np.float32)
                if key.endswith(("q_proj.weight", "k_proj.weight")):
                    weight = _with_pairs_adjacent(weight, _head_width(config))
                writer.write_tensor_data(gguf.quantize(weight, _type_of(shapes[key])))
        finally:
            writer.close()


def _type_of(shape: list[int]) -> Type:
    if len(shape) == 1:
        return Type.F32
    return Type.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[Type.Q8_0][0] else Type.Q8_0


def _with_pairs_adjacent(weight: np.ndarray, width: int) -> np.ndarray:
    """transformers rotates a head's first half against its second, and llama.cpp each dimension against the next."""
    return weight.reshape(-1, 2, width // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _head_width(config: Config) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope(config: Config) -> Config:
    """Before transformers 5 these options were at the top level."""
    return config.get("rope_parameters") or config


def _add_options(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(_rope(config).get("rope_theta", 10_000))
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_rope_dimension_count(_head_width(config))


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = [tokenizer.id_to_token(index) for index in range(size)]
    types = [gguf.TokenType.UNUSED if token is None else gguf.TokenType.NORMAL for token in tokens]
    for index, added in tokenizer.get_added_tokens_decoder().items():
        is_special = added.special or _LOOKS_SPECIAL.fullmatch(added.content)
        types[index] = gguf.TokenType.CONTROL if is_special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(_pre_tokenizer(tokenizer)))
    writer.add_token_list([f"[PAD{index}]" if token is None else token for index, token in enumerate(tokens)])
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=size).add_to_gguf(writer)  # with the chat template


def _pre_tokenizer(tokenizer: Tokenizer) -> str | None:
    """llama.cpp's name for the way that `tokenizer` cuts text into words."""
    if tokenizer.normalizer or not tokenizer.pre_tokenizer:
        return None
    words = tokenizer.pre_tokenizer.pre_tokenize_str(PROBE)
    for name in _PRE_TOKENIZERS:
        merges_alike = getattr(tokenizer.model, "ignore_merges", None) == (name in IGNORE_MERGES)
        if merges_alike and byte_level_splitter(name).pre_tokenize_str(PROBE) == words:
            return name
    return None
