"""Files in Ollama's own form, whose headers differ from what llama.cpp expects.

Ollama patches its copy of llama.cpp to translate them (its folder `llama/compat`). Stock llama.cpp loads some of them
without complaint and computes the wrong thing. This module overrides their keys, and translation.py does the rest.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tieredkv.errors import UnsupportedError

Values = Mapping[str, Any]

# By architecture: Ollama's name for a key, and llama.cpp's.
_RENAMED = {
    "gemma3": {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"},
    "laguna": {"rope.swa.dimension_count": "rope.dimension_count_swa", "rope.swa.freq_base": "rope.freq_base_swa"},
    "mistral3": {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
}
_PRE, _EOS, _EOT = (f"tokenizer.ggml.{name}" for name in ("pre", "eos_token_id", "eot_token_id"))

_USE_GGUF = "use its GGUF from the hub, as in --model owner/repository-GGUF"
_USE_TRANSFORMERS = "use its transformers model from the hub, as in --model owner/repository"
_UNSUPPORTED = "its attention is not supported in any GGUF file, so choose another model"
# What to do about each architecture that Ollama translates and we do not, when llama.cpp cannot load its file.
_ADVICE = {
    **dict.fromkeys(["nemotron_h_moe", "olmo3", "qwen25vl", "qwen3vl", "qwen3vlmoe"], _USE_GGUF),
    **dict.fromkeys(["gemma3n", "laguna"], _USE_TRANSFORMERS),
    **dict.fromkeys(["deepseekocr", "glm4moelite", "glmocr", "llama4", "nemotron_h_omni"], _UNSUPPORTED),
}
_OTHER_MEDIA = re.compile(r"(v|a|s|mm|model\.vision_tower)\.")  # how the names of such weights begin


def overrides(values: Values) -> dict[str, Any]:
    """The keys to set, so that llama.cpp reads the file as it would the same weights from its own converter."""
    architecture = str(values.get("general.architecture"))
    found = {}
    for theirs, usual in _RENAMED.get(architecture, {}).items():
        if f"{architecture}.{theirs}" in values:
            found[f"{architecture}.{usual}"] = values[f"{architecture}.{theirs}"]
    if architecture == "gemma3":
        found = _gemma3_defaults(values) | found
    found = {key: value for key, value in found.items() if key not in values and isinstance(value, int | float | str)}

    if "gemma3.rope.global.freq_base" in values and values.get("gemma3.final_logit_softcapping") == 30:
        found["gemma3.final_logit_softcapping"] = 0.0  # Gemma 2's, which this converter wrote. Gemma 3 has none
    if architecture == "gemma4" and values.get("tokenizer.ggml.model") == "llama":
        found["tokenizer.ggml.model"] = "gemma4"
    if architecture == "mistral3" and values.get("tokenizer.ggml.model") == "gpt2" and _lacks_pre_tokenizer(values):
        found[_PRE] = "tekken"
    if architecture == "llama":
        found |= _llama3_tokenizer(values)
    return found


def require_text_model(values: Values) -> None:
    """Ollama's embedding models: llama.cpp would take the first for one that writes, and aborts on the second."""
    architecture, charsmap = values.get("general.architecture"), values.get("tokenizer.ggml.precompiled_charsmap")
    is_embedding_gemma = architecture == "gemma3" and values.get("gemma3.pooling_type")
    if is_embedding_gemma or (architecture == "bert" and charsmap):
        raise UnsupportedError(f"this {architecture} model is not supported: it is an encoder, and writes no text")


def explained(values: Values, weights: Iterable[str], reason: str) -> str:
    """llama.cpp's `reason` for not loading a file, with what to do if Ollama may have made it."""
    architecture = str(values.get("general.architecture"))
    if any(map(_OTHER_MEDIA.match, weights)):
        advice = _ADVICE.get(architecture, _USE_GGUF)
        return f"it holds image or audio weights too, as Ollama's own {architecture} files do: {advice}"
    if architecture in _ADVICE:
        return f"{reason}. Only Ollama reads its own form of {architecture}: {_ADVICE[architecture]}"
    return reason


def _gemma3_defaults(values: Values) -> dict[str, Any]:
    """Gemma 3's settings that Ollama's files leave out."""
    marks = ["gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base", "gemma3.mm.tokens_per_image"]
    marks += ["tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"]
    if values.keys().isdisjoint(marks) and "gemma3.attention.layer_norm_rms_epsilon" in values:
        return {}
    defaults: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    length = values.get("gemma3.context_length")
    if isinstance(length, int) and length >= 131_072:  # 4B and up
        defaults |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return {f"gemma3.{key}": value for key, value in defaults.items()}


def _llama3_tokenizer(values: Values) -> dict[str, Any]:
    """Early Llama 3 files name no pre-tokenizer, and give the end of a text as the end of a turn."""
    tokens = values.get("tokenizer.ggml.tokens")
    if values.get("tokenizer.ggml.model") != "gpt2" or not isinstance(tokens, list):
        return {}
    if not all(name in tokens for name in ("<|start_header_id|>", "<|eot_id|>", "<|end_of_text|>")):
        return {}
    found: dict[str, Any] = {_PRE: "llama-bpe"} if _lacks_pre_tokenizer(values) else {}
    if found or "<|eot_id|>" in str(values.get("tokenizer.chat_template")):
        for key in (_EOS, _EOT):
            if values.get(key) in (None, tokens.index("<|end_of_text|>")):
                found[key] = tokens.index("<|eot_id|>")
    return found


def _lacks_pre_tokenizer(values: Values) -> bool:
    return values.get(_PRE) in (None, "", "default")
