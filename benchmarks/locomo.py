"""LoCoMo's conversations and questions (Maharana et al., 2024), and the score of an answer."""

import json
import random
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tieredkv.archive.passage import Passage

CATEGORIES = {4: "single-hop", 1: "multi-hop", 2: "temporal"}
FOLLOW_UP = "follow-up"
_FUNCTION_WORDS = """
    a about also an and any are as at be been by can did do does for from had has have he her him his how i if in into
    is it its me my no not of on or our s she so some t than that the their them then there these they this those to too
    up us very was we were what when where which while who why will with would you your"""


@dataclass(frozen=True)
class Question:
    category: str
    text: str
    answer: str
    evidence: tuple[Passage, ...]
    before: str | None = None  # the turn that a follow-up needs


@dataclass(frozen=True)
class Conversation:
    sessions: dict[str, str]  # the text, by its date
    questions: list[Question]

    def first(self, count):
        """Its first sessions, with the questions that they can answer."""
        sessions = dict(list(self.sessions.items())[:count])
        return Conversation(sessions, [q for q in self.questions if all(e.source in sessions for e in q.evidence)])

    def sample(self, counts):
        """So many questions of each category, the same at every call."""
        shuffled = random.Random(0).sample(self.questions, len(self.questions))
        return [q for name, count in counts.items() for q in [q for q in shuffled if q.category == name][:count]]


def load(path):
    return [_conversation(each) for each in json.loads(Path(path).read_bytes())]


def score(given, answer):
    """The share of the answer's content words that were given."""
    return len(_content(answer) & _content(given)) / len(_content(answer))


def _content(text):
    return set(re.findall(r"[^\W_]+", text.lower())) - set(_FUNCTION_WORDS.split())


def _conversation(data):
    sessions, turns, speakers = {}, {}, set()
    for session in data["sessions"]:
        lines = {turn["id"]: f"{turn['speaker']}: {turn['text']}\n" for turn in session["turns"]}
        sessions[session["date"]] = f"{session['date']}\n{''.join(lines.values())}\n"
        turns |= {name: Passage(line, session["date"]) for name, line in lines.items()}
        speakers |= {turn["speaker"] for turn in session["turns"]}
    questions = [
        Question(CATEGORIES[q["category"]], q["question"], str(q["answer"]), tuple(turns[e] for e in q["evidence"]))
        for q in data["questions"]
        if q["category"] in CATEGORIES and _content(str(q["answer"])) and q["evidence"]
        if all(name in turns for name in q["evidence"])
    ]
    return Conversation(sessions, questions + [each for q in questions if (each := _follow_up(q, speakers))])


def _follow_up(question, speakers):
    """The same question in two turns, of which the second says too little alone."""
    if question.text.startswith("When did "):
        before = "Did " + question.text.removeprefix("When did ")
        return replace(question, category=FOLLOW_UP, before=before, text="And when was that?")
    named = [name for name in speakers if name in question.text]
    if question.category == "single-hop" and len(named) == 1:
        text = question.text.replace(named[0], "that person")
        return replace(question, category=FOLLOW_UP, before=f"Who is {named[0]}?", text=text)
    return None
