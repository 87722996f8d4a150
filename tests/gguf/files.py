"""Tiny random models as GGUF files, made by llama.cpp's own converter."""

import io
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from scripts.convert import convert, quantise, vendored
from tests.stream.vocabularies import PROSE, SPECIALS, TEMPLATE

VOCABULARY = 704
TRAINED = 1024
WINDOW = 24


def _rope(kind="default", base=10_000.0, **more):
    return {"rope_type": kind, "rope_theta": base, **more}


_SHAPE = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"intermediate_size": 192, "num_key_value_heads": 2, "max_position_embeddings": TRAINED}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW, "hidden_size": 96}
_LLAMA_3 = _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128)
_LONG = {
    "original_max_position_embeddings": 512,
    "rope_parameters": _rope(
        "longrope",
        partial_rotary_factor=0.75,
        short_factor=[1 + pair / 16 for pair in range(12)],
        long_factor=[1 + pair / 2 for pair in range(12)],
    ),
}
_GRANITE = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}


def _gemma_3(**full):
    """llama.cpp takes every sixth layer for a full one, whatever the model's settings say."""
    bases = {"sliding_attention": _rope(base=1_000.0), "full_attention": _rope(base=100_000.0, **full)}
    return "gemma3_text", "pieces-unmarked", _GEMMA | {"num_hidden_layers": 7, "rope_parameters": bases}


# The model's type, its tokenizer, and its settings.
ROTARY = {
    "llama": ("llama", "gpt-2", {}),
    "llama-pieces": ("llama", "pieces", {}),
    "llama3-rope": ("llama", "gpt-2", {"rope_parameters": _LLAMA_3}),
    "linear": ("llama", "gpt-2", {"rope_parameters": _rope("linear", factor=4.0)}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": _rope(base=1e6)}),
    "yarn": ("qwen2", "qwen2", {"rope_parameters": _rope("yarn", factor=4.0, original_max_position_embeddings=256)}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32, "hidden_size": 96}),
    "gemma2": ("gemma2", "pieces-unmarked", _GEMMA | {"num_hidden_layers": 4, "attn_logit_softcapping": 5.0}),
    "gemma3": _gemma_3(),
    "gemma3-linear": _gemma_3(kind="linear", factor=8.0),  # as from 4B up
    "phi3": ("phi3", "pieces-phi", {"original_max_position_embeddings": TRAINED}),
    "phi3-longrope": ("phi3", "pieces-phi", _LONG),
    "granite": ("granite", "gpt-2", _GRANITE),
    "smollm3": ("smollm3", "gpt-2", {"num_hidden_layers": 4}),  # the fourth has no RoPE
}
_GEMMA_4 = _GROUPED | {"head_dim": 32, "global_head_dim": 64, "hidden_size_per_layer_input": 0, "num_hidden_layers": 4}
_GEMMA_4 |= {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MINISTRAL = _rope("yarn", factor=4.0, original_max_position_embeddings=256, beta_fast=8.0, beta_slow=2.0)
_MINISTRAL |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_QWEN_3_5 = _GROUPED | {"head_dim": 32, "num_hidden_layers": 4, "full_attention_interval": 2}
_QWEN_3_5 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN_3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN_3_5["rope_parameters"] = _rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
_GRANITE_H = _GROUPED | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "num_local_experts": 0}
_GRANITE_H |= {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "shared_intermediate_size": 192}
_GRANITE_H |= {"num_experts_per_tok": 0, "position_embedding_type": "nope", "attention_multiplier": 0.15}
_LFM_2 = _GROUPED | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_ff_dim": 192}
_LFM_2 |= {"block_auto_adjust_ff_dim": False}
_GPT_OSS = _GROUPED | {"head_dim": 32, "num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": WINDOW}
_GPT_OSS["rope_parameters"] = _rope("yarn", factor=4.0, original_max_position_embeddings=256)
_SHARED = {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
}
_SHARED |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", "qwen2", _QWEN_3_5),
    "granite-h": ("granitemoehybrid", "gpt-2", _GRANITE_H),
    "lfm2": ("lfm2", "gpt-2", _LFM_2),
}
OTHERS = HYBRIDS | {
    "gpt-oss": ("gpt_oss", "gpt-2", _GPT_OSS),
    "gemma4": ("gemma4_text", "pieces-unmarked", _GEMMA_4),
    "qwen3-moe": ("qwen3_moe", "qwen2", _GROUPED | _EXPERTS),
    "ministral3": ("ministral3", "gpt-2", _GROUPED | {"head_dim": 32, "rope_parameters": _MINISTRAL}),
    "gpt2": ("gpt2", "gpt-2", {"n_positions": TRAINED, "n_ctx": TRAINED}),
    "bloom": ("bloom", "gpt-2", {}),
    "mamba": ("mamba", "gpt-2", {}),
    "gemma4-shared": ("gemma4_text", "pieces-unmarked", _GEMMA_4 | _SHARED),
    "bert": ("bert", "gpt-2", {"intermediate_size": 192}),
}
_QWEN_2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
)


class Tiny(NamedTuple):
    path: Path  # in F32
    folder: Path  # the transformers model and tokenizer that it was converted from


def build(name, root):
    kind, vocabulary, settings = (ROTARY | OTHERS)[name]
    made = Tiny(root / f"{name}.gguf", root / name)
    _model(kind, (_GROUPED if name in ROTARY else _SHAPE) | settings).save_pretrained(made.folder)
    _save_tokenizer(vocabulary, made.folder)
    if kind == "granitemoehybrid":  # the converter knows the published name, which transformers changes
        config = made.folder / "config.json"
        config.write_text(config.read_text().replace('"full_attention"', '"attention"'))
    with patch.object(vendored("conversion").ModelBase, "no_mtp", True):  # no head for drafts, which transformers lacks
        convert(made.folder, made.path, "F32", pre_tokenizer=vocabulary)
    return made


def quantised(path, quant):
    out = path.with_stem(f"{path.stem}-{quant}")
    if not out.exists():
        quantise(path, out, quant)
    return out


def split(path, parts):
    """The first of `parts` files, in a new folder beside `path`: a test may delete or damage them."""
    gguf = vendored("gguf")
    whole = gguf.GGUFReader(path)
    folder = path.with_name(f"{path.stem}-in-{parts}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    each = -(-len(whole.tensors) // parts)
    writer = gguf.GGUFWriter(
        folder / path.name, whole.fields["general.architecture"].contents(), split_max_tensors=each
    )
    for key, field in whole.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in whole.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    _write(writer)
    first, *others = sorted(folder.iterdir())
    assert len(others) == parts - 1, f"{len(whole.tensors)} tensors do not make {parts} equal parts"
    return first


def edited(path, out, values, weights=(), renamed=str):
    """A copy whose header has these `values`, less those that are None, and that has more `weights`, by name.

    They come amid its own weights, each of which is `renamed`.
    """
    gguf = vendored("gguf")
    whole = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(out, values.get("general.architecture") or whole.fields["general.architecture"].contents())
    for key, field in whole.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in values:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in values.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for number, tensor in enumerate(whole.tensors):
        writer.add_tensor(renamed(tensor.name), tensor.data, raw_dtype=tensor.tensor_type)
        for name in weights if number == 3 else ():
            writer.add_tensor(name, torch.zeros(9).numpy())
    _write(writer)
    return out


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def _model(kind, settings):
    """Attention is sharp, so a wrong key or position shows in the logits."""
    tokens = {"bos_token_id": SPECIALS.index("<s>"), "eos_token_id": SPECIALS.index("<|im_end|>"), "pad_token_id": None}
    config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, initializer_range=0.08, **tokens, **settings)
    with torch.random.fork_rng(devices=[]):  # a test draws the same numbers whether or not it was first to ask
        torch.manual_seed(0)
        model = (AutoModel if kind == "bert" else AutoModelForCausalLM).from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            if weight.ndim == 1:  # norms and biases
                weight += 0.2 * torch.randn_like(weight)
            if name.endswith(("q_proj.weight", "k_proj.weight", "qkv_proj.weight")):
                weight *= 2
            elif name.endswith("q_norm.weight") and "num_kv_shared_layers" in settings:  # Gemma 4 scales no scores
                weight *= 0.4
            elif name.endswith("q_norm.weight"):  # which undoes that
                weight += 1.5
            elif name.endswith("sinks"):  # enough to count beside sharp attention
                weight += 8
    return model


def _save_tokenizer(kind, folder):
    has_pieces = kind.startswith("pieces")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=_from_pieces(kind) if has_pieces else _byte_level(kind),
        bos_token="<s>" if has_pieces else None,
        eos_token="<|im_end|>",
        unk_token="<unk>",
        pad_token="</s>",  # or the class that loads Qwen 2's adds one
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    if has_pieces:
        (folder / "tokenizer.model").write_bytes(_pieces(kind))


@cache
def _byte_level(kind):
    """`kind` is llama.cpp's name for the way that it splits text."""
    backend = Tokenizer(models.BPE())
    splitting = [pre_tokenizers.Split(Regex(_QWEN_2), "isolated")] if kind == "qwen2" else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splitting, to_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIALS, initial_alphabet=to_bytes.alphabet(), show_progress=False
    )
    backend.train_from_iterator(PROSE.splitlines(keepends=True), trainer)
    return backend


@cache
def _pieces(kind):
    """A SentencePiece model. Llama's and Phi's put a space before the first word, and Gemma's does not."""
    from sentencepiece import SentencePieceTrainer

    SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=(written := io.BytesIO()),
        model_type="bpe",
        vocab_size=VOCABULARY,
        control_symbols=[*SPECIALS[3:], "<|endoftext|>"],  # llama.cpp loads no Phi-3 without it
        byte_fallback=True,
        add_dummy_prefix=kind != "pieces-unmarked",
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return written.getvalue()


def _from_pieces(kind):
    """The same tokenizer for transformers, which would need protobuf to read it."""
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_proto=_pieces(kind)).id_to_piece(list(range(VOCABULARY)))
    ids = {piece: index for index, piece in enumerate(pieces)}
    halves = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    stripping = SPECIALS[2:] if kind == "pieces-phi" else []  # Phi-3's swallow the white space that follows them
    backend.add_special_tokens(
        [AddedToken(name, rstrip=name in stripping, special=True) for name in [*SPECIALS, "<|endoftext|>"]]
    )
    marks_start = kind != "pieces-unmarked"
    marking = [normalizers.Prepend("▁")] * marks_start
    backend.normalizer = normalizers.Sequence([*marking, normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", ids["<s>"])])
    unmarking = [decoders.Strip(" ", 1, 0)] * marks_start
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *unmarking]
    )
    return backend
