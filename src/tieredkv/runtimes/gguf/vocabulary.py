"""A tokenizer from a GGUF file's metadata, which gives the ids that llama.cpp gives."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from tieredkv.errors import UnsupportedError
from tieredkv.runtimes.gguf.merges import merges_by_score
from tieredkv.runtimes.gguf.pretokenizers import ADD_BOS, IGNORE_MERGES, PATTERNS

# Plain prose first, for checking a model's numbers. The rest tells the pre-tokenizers apart.
PROBE = (
    "The old lighthouse stood at the end of a narrow road, and every evening the keeper climbed the stairs to light "
    "the lamp. From the top he could see the fishing boats coming home, the children playing on the beach, and the "
    "smoke rising from the houses in the village. He had lived there for many years, and he knew the sea well.\n\n"
    "I'm sure they'll say it's 1234567 or  3.14159, but WE'VE paid $20,000 (in 2024) and DON'T mind; 'Tis so.\n"
    "def getHTTPValue(x_1, camelCase):\r\n\tif x_1 >= 100:  # a/b\n        return {'k': [`x`]};\n// end.\n/usr\n \n"
    "Caf\u00e9 na\u00efve \u00dcber   cafe\u0301 \u041f\u0440\u0438\u0432\u0435\u0442 \u0939\u093f\u0902\u0926\u0940 "
    "\u4f60\u597d\uff0c\u4e16\u754cabc \u3053\u3093\u306b\u3061\u306f \ud55c\uad6d\uc5b4 \U0001f600\U0001f680!  "
)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\u2581"

# llama.cpp takes these for control tokens, whatever type the file gives them...
_ENDINGS = (
    "<|eot_id|> <|eot|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <|endoftext|> "
    "<|end_of_text|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> <|tool_response> <EOT> _<EOT> [EOT] [EOS] "
    "<｜end▁of▁sentence｜> [e~["
)
# ...and these, unless the file names a token for the role.
_INFILL = {
    "fim_pre prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|>",
    "fim_suf suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|>",
    "fim_mid middle": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}


def require_known_kind(values: Mapping[str, Any]) -> tuple[str, str]:
    """The names of the tokenizer and of its pre-tokenizer."""
    kind, pre = values.get("tokenizer.ggml.model"), str(values.get("tokenizer.ggml.pre") or "default")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise UnsupportedError(f"the file's tokenizer is {kind!r}, and only gpt2, llama and gemma4 are supported")
    if kind == "gpt2" and pre not in PATTERNS:
        raise UnsupportedError(f"the file's tokenizer is gpt2 with the pre-tokenizer {pre!r}, which is not supported")
    return kind, pre


def tokenizer_of(values: Mapping[str, Any]) -> Tokenizer:
    """Raises UnsupportedError for a kind of tokenizer that is not known here, or a vocabulary that is not sound."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in values.items()}
    kind, pre = require_known_kind(values)
    if kind != "llama" and own.get("metaspace.prepend_scheme", "never") != "never":
        raise UnsupportedError(f"the file's tokenizer is {kind} with a space before the text, which is not supported")

    tokens = list(_listed(own, "tokens", str))
    types = list(_listed(own, "token_type", int, len(tokens))) if "token_type" in own else [_NORMAL] * len(tokens)
    ids = _ids(tokens, types)
    if kind != "gpt2" and not all(f"<0x{byte:02X}>" in ids or byte < 128 and chr(byte) in ids for byte in range(256)):
        # We would drop a rare character, and llama.cpp would abort on it.
        raise UnsupportedError(f"the file's {kind} tokenizer lacks the byte tokens that spell rare characters")
    _retype(own, ids, types)
    if kind == "llama":
        scores = _listed(own, "scores", int | float, len(tokens)) if "scores" in own else [0] * len(tokens)
        # Unlike llama.cpp, never into a control token, which plain text must not be able to spell.
        merges: list[Any] = merges_by_score(tokens, scores, [each in (_NORMAL, _USER_DEFINED) for each in types])
    else:
        merges = [tuple(merge.split(" ")) for merge in _listed(own, "merges", str)]
    try:
        whole_words = kind == "gpt2" and pre in IGNORE_MERGES
        tokenizer = Tokenizer(BPE(ids, merges, byte_fallback=kind != "gpt2", ignore_merges=whole_words))
    except Exception as error:  # the library has no narrower class
        raise UnsupportedError(f"the merges of the file's {kind} tokenizer do not fit its tokens: {error}") from None

    if kind == "gpt2":
        tokenizer.pre_tokenizer, tokenizer.decoder = byte_level_splitter(pre), decoders.ByteLevel()
    else:
        _spell_in_characters(tokenizer, kind == "llama" and own.get("add_space_prefix", True))
    if kind == "gemma4":
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    tokenizer.add_tokens(_added(tokens, types, str(own.get("general.name", "")).lower()))

    named = named_tokens(values)
    adds_bos = kind == "gemma4" or own.get("add_bos_token", kind == "llama" or pre in ADD_BOS)
    ends = [role for role, is_added in [("bos", adds_bos), ("eos", own.get("add_eos_token"))] if is_added]
    if missing := [role for role in ends if role not in named]:
        raise UnsupportedError(f"the file's {kind} tokenizer adds a {missing[0]} token, but does not name one")
    if ends:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part in ("$A", *ends)],
            special_tokens=[{"id": role, "ids": [named[role]], "tokens": [tokens[named[role]]]} for role in ends],
        )
    return tokenizer


def named_tokens(values: Mapping[str, Any]) -> dict[str, int]:
    """The ids of those that the file has, of bos, eos, unk, sep, pad and mask."""
    keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic
    usual = {"unk": 0, "bos": 1, "eos": 2} if values.get("tokenizer.ggml.model") == "llama" else {}
    given = {role: values.get(f"tokenizer.ggml.{key}_token_id") for role, key in keys.items()}
    count = len(values.get("tokenizer.ggml.tokens", ()))
    found = [*usual.items(), *given.items()]
    return {role: index for role, index in found if isinstance(index, int) and 0 <= index < count}


def _listed(own: Mapping[str, Any], key: str, kind: Any, least: int = 1) -> list[Any]:
    items = own.get(key)
    if not (isinstance(items, list) and len(items) >= least and isinstance(items[0], kind)):
        raise UnsupportedError(f"the file's {own['model']} tokenizer lacks a whole list of its {key}")
    return items


def _ids(tokens: list[str], types: list[int]) -> dict[str, int]:
    """Renames the tokens that no text can reach: empty ones, and twins, which invalid UTF-8 can leave."""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens) or "" in ids:
        ids = {}
        for index, token in enumerate(tokens):
            if not token or token in ids:
                tokens[index], types[index] = f"[EMPTY_{index}]", _UNUSED
            ids[tokens[index]] = index
    return ids


def _retype(own: Mapping[str, Any], ids: Mapping[str, int], types: list[int]) -> None:
    """The corrections that llama.cpp makes to a file's token types."""
    found = dict.fromkeys(_ENDINGS.split(), _CONTROL)
    for roles, names in _INFILL.items():
        if not any(f"{role}_token_id" in own for role in roles.split()):
            found |= dict.fromkeys(names.split(), _CONTROL)
    # gpt-oss's answers cannot be taken apart without these, so they are decoded.
    found |= dict.fromkeys(["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"], _USER_DEFINED)
    if ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
        found["<|end|>"] = _USER_DEFINED
    if "<|tool_response>" in ids:  # in Gemma 4 it is an HTML tag
        found["</s>"] = _NORMAL
    for token in found.keys() & ids.keys():
        types[ids[token]] = found[token]


def byte_level_splitter(name: str) -> pre_tokenizers.PreTokenizer:
    """Cuts a text into words as llama.cpp's pre-tokenizer `name` does, and spells them in bytes."""
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _spell_in_characters(tokenizer: Tokenizer, space_first: bool) -> None:
    there: list[Any] = [normalizers.Replace(" ", _SPACE)]
    back: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if space_first:
        there.insert(0, normalizers.Prepend(_SPACE))
        back.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(there), decoders.Sequence(back)


def _added(tokens: list[str], types: list[int], model_name: str) -> list[AddedToken]:
    """Unused tokens count as special, so that they decode to nothing."""
    strips = "phi-3" in model_name or "phi3" in model_name  # a file has no place to say so
    return [
        AddedToken(
            token,
            special=kind != _USER_DEFINED,
            normalized=False,
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, types, strict=False)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED)
    ]
