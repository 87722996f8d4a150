"""A Hugging Face Llama's weights as GGUF files for llama.cpp, and the logits that they must give.

The files have no vocabulary, since llama.cpp is given the same ids as the others.
"""

import sys
from importlib import import_module

import numpy as np
import torch
from speed_contender import PIECE
from speed_llama import REFERENCE, WEIGHTS

from tieredkv.cli.loading import load_model


def can_export(config):
    return config.model_type == "llama" and config.rope_parameters["rope_type"] == "default"


@torch.no_grad()
def export(setup):
    sys.path.insert(0, str(setup.llama / "source/vendor/llama.cpp/gguf-py"))
    gguf = import_module("gguf")
    model, _ = load_model(setup.model, "cpu", "float32")
    np.save(setup.folder / REFERENCE, model(torch.tensor([setup.ids[:PIECE]]), logits_to_keep=1).logits[0, 0].numpy())
    for weights in WEIGHTS:
        writer = gguf.GGUFWriter(setup.folder / f"{weights}.gguf", "llama")
        _describe(writer, model.config)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
        for name, tensor in model.named_parameters():
            if ".q_proj." in name or ".k_proj." in name:
                tensor = _interleaved(tensor, model.config.head_dim)
            kind = gguf.GGMLQuantizationType[weights.upper() if tensor.ndim == 2 else "F32"]
            data = gguf.quantize(tensor.numpy(), kind)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _interleaved(tensor, width):
    """RoPE pairs a head's two halves in transformers, and neighbours in llama.cpp."""
    return tensor.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)


def _describe(writer, config):
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
