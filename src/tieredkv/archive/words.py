"""Text as the index takes it, and a question as search terms.

SQLite's tokenizer folds case and accents, splits at punctuation and stems English. What it lacks is done here: scripts
without spaces are split into characters and searched by pairs, and `camelCase` is also indexed by its parts.
So are emoji, and a word after an escape such as JSON's `\\n`.
"""

import re
import unicodedata
from itertools import pairwise
from typing import NamedTuple

TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
MOST_TERMS = 64  # of a long message, the last ones

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul. Korean has spaces, but joins particles to its nouns.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff"
)
_UNSPACED_RUN = re.compile(f"([{UNSPACED}]+)")
_HIRAGANA = re.compile("[\u3041-\u309f]+")
_HUMP = re.compile(r"[A-Z](?:(?<=[a-z0-9].)|[A-Z][a-z]{2})")  # from the capital, which `re` can scan for
_HUMPS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ASCII_WORD = re.compile(r"[A-Za-z0-9]+")
_AFTER_ESCAPE = re.compile(r"\\[nrt](\w+)")
_EMOJI = re.compile("[\u2600-\u27bf\u2b50\U0001f1e6-\U0001faff]")
_JOINED_WORDS = re.compile(r"\w+(?:[-./:@]\w+)*")
_WORD = re.compile(r"[^\W_]+")
_IDENTIFIER = re.compile(r"\d|\w[_./@]\w")
_INVISIBLE = re.compile("[\xad\u200c\u200d\u2060\ufe00-\ufe0f\ufeff]")
_SENTENCE = re.compile(r"[^\n]+?(?:[.!?]+(?=\s)|[。！？]|$)", re.MULTILINE)
_CLAUSE = re.compile(r".+?(?:[,;:](?=\s)|[，；：]|$)")
_REQUEST = re.compile(
    r"[?？؟]\W*$|^\W*(?:(?:please|now|and|so|ok|okay|again)\W+)*(?:what|which|who|whose|why|how|can you|could you|"
    r"tell|remind(?! me that)|give|repeat|say|show|explain|describe|list|name the|state the|summari[sz]e|write|find)\b",
    re.IGNORECASE,
)

_STOP_WORDS = """
    a about again all also am an and any are as at be been being but by can could d did didn do does doesn doing don
    for from had has have having he her here hers him his how i if in into is isn it its just ll m me my no not of on
    or our ours please re s she should so some t than that the their theirs them then there these they this those to
    too up us ve very was wasn we were what when where which while who whom whose why will with would you your yours
    according hello hey hi ok okay recall remember remind tell thank thanks yes
    的 了 是 在 我 你 他 她 它 们 吗 呢 吧 啊 和 有 这 那 个 么 什 哪 谁 请 什么 多少 怎么 哪里 何"""
# These frame a question. The passage that answers it may well do without them.
_FRAMING_WORDS = """
    answer before briefly called describe document earlier exactly explain file give kind know long many mean mention
    mentioned more much name named now once one only repeat said say says sentence show sort text told word words"""
STOP_WORDS, _FRAMING = frozenset(_STOP_WORDS.split()), frozenset(_FRAMING_WORDS.split())
_POINTS_BACK = re.compile(
    r"^\W*(?:and|but|so|what about|how about)\b|[他她它]|それ|その|"
    r"\b(?:he|her|him|his|it|its|she|that|their|them|then|there|these|they|this|those)\b",
    re.IGNORECASE,
)
_YOU_SAID = re.compile(r"\b(?:did you|your|you (?:\w+ed|said|told|wrote|gave|made|chose))\b", re.IGNORECASE)
_ABOUT_ME = re.compile(r"\b(?:my|our)\b|(?<!how )\b(?:am|do|did|was) I\b", re.IGNORECASE)
# People ask for these facts about themselves in other words than they told them in.
_ALSO_TOLD_AS = {
    word: group.partition(": ")[2].split(", ")
    for group in (
        "job profession occupation career living work: i work, my job, i am a, i m a, i am an, i m an",
        "name: i am, i m, call me",
        "city town hometown home address live: i live, i moved, i am from, i m from",
        "age old: years old, i turned, born",
        "birthday: born",
    )
    for word in group.partition(":")[0].split()
}


class Term(NamedTuple):
    words: str  # as the index takes them, to be found side by side
    share: float = 1.0  # of a word's weight
    is_name: bool = False  # written as a name or an identifier is
    is_bonus: bool = False  # a passage lacks nothing without it
    also: tuple[str, ...] = ()  # phrases that count as it does


def indexed(text: str) -> str:
    text = _UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", plain(text)) if not text.isascii() else text
    if _HUMP.search(text):
        text += " " + " ".join(_HUMPS.sub(" ", word) for word in _ASCII_WORD.findall(text) if _HUMP.search(word))
    return " ".join([text, *_AFTER_ESCAPE.findall(text), *_emoji(text)])


def _emoji(text: str) -> list[str]:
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


def terms(question: str) -> list[Term]:
    found: list[Term] = []
    for sentence in _SENTENCE.findall(plain(question)):
        for number, run in enumerate(_UNSPACED_RUN.split(sentence)):
            found += _unspaced_terms(run) if number % 2 else _spaced_terms(run)
    if not _WORD.search(question):  # beside words they only set the tone
        found = [Term(word) for word in _emoji(question)]
    if is_about_the_user(question):
        found = [term._replace(also=tuple(_ALSO_TOLD_AS.get(term.words.lower(), ()))) for term in found]
    unique = {term.words.casefold(): term for term in found}
    return list(unique.values())[-MOST_TERMS:]


def follows_up(question: str) -> bool:
    """Whether it leans on the turn before, as "And when was that?" does."""
    own = [term for term in terms(question) if not term.is_bonus]
    return bool((not own or (len(own) <= 3 and points_back(question))) and told_and_asked(question)[1])


def points_back(question: str) -> bool:
    """Whether it has a word such as "she" or "that", and no name of its own for that word to mean."""
    return bool(_POINTS_BACK.search(question)) and not any(term.is_name for term in terms(question))


def asks_or_names(message: str) -> bool:
    """Whether it says what to look for: by a question, a name, a number, or an identifier such as `max_tokens`."""
    is_particular = any(term.is_name for term in terms(message)) or _IDENTIFIER.search(message)
    return bool(is_particular or told_and_asked(message)[1])


def is_about_the_user(question: str) -> bool:
    return bool(_ABOUT_ME.search(question))


def asks_for_an_answer(question: str) -> bool:
    """Whether it is about what the assistant said earlier."""
    return bool(_YOU_SAID.search(question))


def words_of(text: str) -> list[str]:
    """Stop words too."""
    return [word.casefold() for word in _words(indexed(text), _WORD)]


def _spaced_terms(sentence: str) -> list[Term]:
    found, before = [], ""
    for number, joined in enumerate(_words(sentence, _JOINED_WORDS)):
        words = _words(joined, _WORD)
        if len(words) > 1:  # such as max_new_tokens or INV-2041
            found.append(Term(" ".join(words), is_bonus=True))
        for word in words:
            is_name = not word.islower() and not word.isdigit() and (number > 0 or not word.istitle())
            if word.casefold() in STOP_WORDS and not (is_name and word.isupper() and len(word) > 1):
                before = ""
                continue
            is_name, frames = is_name and word != word.lower(), word.lower() in _FRAMING
            found.append(Term(word, 0.5, is_bonus=True) if frames and not is_name else Term(word, is_name=is_name))
            if _HUMP.search(word):
                found.append(Term(_HUMPS.sub(" ", word), is_bonus=True))
            if before:
                found.append(Term(f"{before} {word}", share=0.3, is_bonus=True))
            before = word
    return found


def _unspaced_terms(run: str) -> list[Term]:
    """Most words are two characters or more. Hiragana mostly spells grammar."""
    pairs = [pair for pair in pairwise(run) if "".join(pair) not in STOP_WORDS]
    found = [Term(" ".join(pair), 0.1 if any(map(_is_grammar, pair)) else 0.6) for pair in pairs]
    return found + [Term(each, 0.25 if len(run) > 1 else 1.0) for each in run if not _is_grammar(each)]


def _is_grammar(character: str) -> bool:
    return character in STOP_WORDS or bool(_HIRAGANA.match(character))


def _words(text: str, pattern: re.Pattern[str]) -> list[str]:
    """`\\w` leaves out combining marks, which would break up the words of Indic scripts."""
    masked = text if text.isascii() else "".join("a" if unicodedata.category(c)[0] == "M" else c for c in text)
    return [text[match.start() : match.end()] for match in pattern.finditer(masked)]


def plain(text: str) -> str:
    return _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
