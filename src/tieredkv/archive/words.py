"""Text as the index takes it.

SQLite's tokenizer folds case and accents, splits at punctuation and stems English. What it lacks is done here: other
alphabets are stemmed, scripts without spaces are split into characters, and `camelCase` is also indexed by its parts.
So are emoji, and a word after an escape such as JSON's `\\n`.
"""

import re
import unicodedata
from functools import cache, lru_cache
from os.path import commonprefix

from Stemmer import Stemmer

TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul. Korean has spaces, but joins particles to its nouns.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff"
)
UNSPACED_RUN = re.compile(f"([{UNSPACED}]+)")
WORD = re.compile(r"[^\W_]+")
_HUMP = re.compile(r"[A-Z](?:(?<=[a-z0-9].)|[A-Z][a-z]{2})")  # from the capital, which `re` can scan for
_HUMPS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ASCII_WORD = re.compile(r"[A-Za-z0-9]+")
_AFTER_ESCAPE = re.compile(r"\\[nrt](\w+)")
_EMOJI = re.compile("[\u2600-\u27bf\u2b50\U0001f1e6-\U0001faff]")
_INVISIBLE = re.compile("[\xad\u200c\u200d\u2060\ufe00-\ufe0f\ufeff]")
_SENTENCE = re.compile(r"[^\n]+?(?:[.!?]+(?=\s)|[。！？]|$)", re.MULTILINE)
_CLAUSE = re.compile(r".+?(?:[,;:](?=\s)|[，；：]|$)")
_REQUEST = re.compile(
    r"[?？؟]\W*$|^\W*(?:(?:please|now|and|so|ok|okay|again)\W+)*(?:what|which|who|whose|why|how|can you|could you|"
    r"tell|remind(?! me that)|give|repeat|say|show|explain|describe|list|name the|state the|summari[sz]e|write|find)\b",
    re.IGNORECASE,
)

_STOP_WORDS = """
    a about above across again against all along already also although always am among an and another any anything are
    aren around as at be because been being below between both but by can cannot could couldn d did didn do does doesn
    doing don down during each either else even ever every for from further get gets got had hadn has hasn have haven
    having he her here hers herself him himself his how however i if in into is isn it its itself just let ll m may me
    might mine most must my myself no nor not of off on onto or other others our ours out over own per please quite
    rather re really regarding s same shall she should shouldn since so some something still such t than that the their
    theirs them themselves then there these they this those though through throughout thus to too toward towards under
    until up upon us ve very via was wasn we were weren what when where whether which while who whom whose why will with
    within without would wouldn yet you your yours yourself
    according hello hey hi ok okay recall remember remind tell thank thanks yes
    的 了 是 在 我 你 他 她 它 们 吗 呢 吧 啊 和 有 这 那 个 么 什 哪 谁 请 什么 多少 怎么 哪里 何"""
STOP_WORDS = frozenset(_STOP_WORDS.split())

# Letters that have no accent to remove, and that people type as others. The dot is what folding leaves of İ.
_SPELLINGS = {"ё": "е", "ı": "i", "\u0307": "", "ł": "l", "đ": "d", "ø": "o", "œ": "oe", "æ": "ae"}
_SPELLED = re.compile(f"[{''.join(_SPELLINGS)}]")
# The alphabet tells which Snowball stemmer a word needs.
_ALPHABETS = {
    "russian": "\u0400-\u04ff",
    "greek": "\u0370-\u03ff",
    "armenian": "\u0561-\u0587",
    "arabic": "\u0621-\u065f\u0670-\u06d3",
    "hindi": "\u0900-\u0963",
    "tamil": "\u0b80-\u0bd7",
}
_OTHER_WORD = re.compile("|".join(f"(?P<{language}>[{letters}]+)" for language, letters in _ALPHABETS.items()))
_OTHER_LETTER = re.compile(f"[{''.join(_ALPHABETS.values())}]")
_ARABIC_AND = re.compile("^[وف](?=ال|بال|لل)")  # before the article, where the stemmer leaves both
# The Latin alphabet does not tell. Its words are indexed as English, and looked up by the start that all stems keep.
_LATIN = """
    czech danish dutch finnish french german hungarian italian polish portuguese romanian spanish swedish turkish"""
_SHORTEST_STEM = 4  # letters


def indexed(text: str) -> str:
    text = text if text.isascii() else plain(text)
    found = _ASCII_WORD.findall(text) if _HUMP.search(text) else []
    parts = [humps(word) for word in found if not word.islower() and _HUMP.search(word)]
    return " ".join([folded(text), *parts, *_AFTER_ESCAPE.findall(text), *emoji(text)])


def folded(text: str) -> str:
    """With its words in the form in which they are indexed, where SQLite would not find that form itself."""
    if text.isascii():
        return text
    text = _SPELLED.sub(lambda letter: _SPELLINGS[letter[0]], text.casefold())
    if _OTHER_LETTER.search(text):
        text = _OTHER_WORD.sub(lambda word: _stem(str(word.lastgroup), word[0]), text)
    return UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", text)


def shared_start(word: str) -> str | None:
    """The letters that a word of the Latin alphabet keeps when it is inflected, whatever its language."""
    word = word.lower().replace("\u0307", "")
    if len(word) < _SHORTEST_STEM or not word.isalpha() or max(word) > "\u024f":
        return None
    whole = _unaccented(word)
    kept = min(len(commonprefix([whole, _unaccented(_stem(language, word))])) for language in _LATIN.split())
    start = whole[: max(kept, _SHORTEST_STEM, len(whole) // 2)]
    if not (stem := _stem("porter", whole)).startswith(_stem("porter", start)):  # it would miss the word itself
        start = commonprefix([start, stem])
    return start if len(start) >= _SHORTEST_STEM else None


def humps(word: str) -> str:
    """The parts of `camelCase`, with spaces between them."""
    return _HUMPS.sub(" ", word)


def emoji(text: str) -> list[str]:
    """Each as a word, since the tokenizer drops them."""
    return [] if text.isascii() else [f"emoji{ord(each)}" for each in _EMOJI.findall(text)]


def told_and_asked(message: str) -> tuple[str, str]:
    """The sentences that state something, and those that only ask."""
    told: list[str] = []
    asked: list[str] = []
    for sentence in _SENTENCE.findall(message):
        # "I am allergic to nuts, is this safe?" asks from its last clause on, or from the first that opens a request.
        clauses = _CLAUSE.findall(sentence)
        first = next((at for at, clause in enumerate(clauses) if _REQUEST.search(clause)), len(clauses))
        told += ["".join(clauses[:first])] * (first > 0)
        asked += ["".join(clauses[first:])] * (first < len(clauses))
    return " ".join(told), " ".join(asked)


def sentences(text: str) -> list[str]:
    return _SENTENCE.findall(text)


def words_of(text: str) -> list[str]:
    """As they are indexed, with the stop words."""
    return [word.casefold() for word in matches(WORD, indexed(text))]


def stems(text: str) -> set[str]:
    """Those of its words that are no stop words, to compare one text with another."""
    return {_stem("porter", _unaccented(word)) for word in words_of(text) if word not in STOP_WORDS}


def matches(pattern: re.Pattern[str], text: str) -> list[str]:
    """`\\w` leaves out combining marks, which would break up the words of Indic scripts."""
    masked = text if text.isascii() else "".join("a" if unicodedata.category(c)[0] == "M" else c for c in text)
    return [text[match.start() : match.end()] for match in pattern.finditer(masked)]


def plain(text: str) -> str:
    return _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))


def _unaccented(word: str) -> str:
    if word.isascii() or max(word) > "\u024f":
        return word
    return unicodedata.normalize("NFD", folded(word)).encode("ascii", "ignore").decode()


@lru_cache(maxsize=1 << 15)
def _stem(language: str, word: str) -> str:
    return str(_stemmer(language).stemWord(_ARABIC_AND.sub("", word))) or word


@cache
def _stemmer(language: str) -> Stemmer:
    return Stemmer(language, 0)
