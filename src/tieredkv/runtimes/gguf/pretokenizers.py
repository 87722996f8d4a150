"""How llama.cpp cuts a text into words, for each value of `tokenizer.ggml.pre`.

Where its patterns only approximate a model's own, these follow llama.cpp.
"""

_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}", "[0-9]{3}"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # only ASCII has a case here
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_FAMILIES = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS],
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": [_GPT2],
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": [_DIGIT, _GPT2],
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": [_by_words(_DIGITS)],
    "dbrx smaug-bpe chatglm-bpe glm4 glm5": [_by_words(_DIGITS)],
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo bailingmoe bailingmoe2": [
        _by_words(_DIGIT)
    ],
    "qwen35": [_by_words(_DIGIT, r"\p{L}\p{M}")],
    "minicpm5": [_DIGITS, _by_words(r"\p{N}+")],
    "seed-coder": [rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_BLANKS}"],
    "tekken pixtral": [_by_case(_DIGIT)],
    "gpt-4o llama4 kanana2 minimax-m2": [_by_case(_DIGITS, f"(?:{_SUFFIX})?")],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?[{_CASED_LETTERS}]+",
        r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
        r"\s+\z",
        _ASIAN,
        r"\p{N}+",
    ],
    "deepseek-v3 hunyuan-dense": [
        _DIGITS,
        r"[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
    ],
}

# Each pattern cuts the pieces that the one before it left.
PATTERNS = {name: patterns for names, patterns in _FAMILIES.items() for name in names.split()}
# These begin with a BOS, unless the file says otherwise.
ADD_BOS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral"}
# With these, a word that is in the vocabulary is one token, whatever the merges would make of it.
IGNORE_MERGES = ADD_BOS | {"glm4", "glm5", "minicpm5"}
