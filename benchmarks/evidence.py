"""Texts with questions whose evidence is known, so that a search can be scored without a language model."""

import ast
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import locomo

ENOUGH = 100  # characters on end, from which a message counts as shown
LONGEST_METHOD = 40  # lines
# BEAM's other kinds ask for a summary or an order of events, or test a preference that the question does not mention.
FACTS = (
    "information_extraction",
    "knowledge_update",
    "contradiction_resolution",
    "temporal_reasoning",
    "multi_session_reasoning",
)


@dataclass(frozen=True)
class Text:
    text: str
    source: str | None = None  # a message has none
    speaker: str | None = None


@dataclass(frozen=True)
class Question:
    text: str
    evidence: tuple[str, ...]
    must_be_whole: bool = False

    def score(self, shown):
        """The share of the evidence that is in one of the `shown` texts. Spacing does not count."""
        whole = "\0".join(map(_spaced, shown))

        def is_shown(text):
            size = len(text) if self.must_be_whole else min(ENOUGH, len(text))
            return any(text[start : start + size] in whole for start in range(len(text) - size + 1))

        return sum(is_shown(_spaced(each)) for each in self.evidence) / len(self.evidence)


@dataclass(frozen=True)
class Collection:
    texts: list[Text]
    questions: list[Question]


def beam(path, facts):
    """Assistant chats, with the questions that name the messages of their answer: those for FACTS, or the rest."""
    for chat in json.loads(Path(path).read_bytes()):
        messages, questions = {each["id"]: each["content"] for each in chat["messages"]}, []
        for kind, group in chat["questions"].items():
            for each in group if (kind in FACTS) == facts else ():
                if known := [messages[number] for number in _ids(each.get("source_chat_ids")) if number in messages]:
                    questions.append(Question(each["question"], tuple(dict.fromkeys(known))))
        yield Collection([Text(each["content"], speaker=each["role"]) for each in chat["messages"]], questions)


def as_one_file(chat):
    """The same chat as a transcript, in which the search is not told who speaks."""
    return Collection(
        [Text("".join(f"{each.speaker}: {each.text}\n\n" for each in chat.texts), "chat.txt")], chat.questions
    )


def conversations(path, count):
    """LoCoMo's, with so many questions of each category."""
    for each in locomo.load(path):
        sample = each.sample(dict.fromkeys(locomo.CATEGORIES.values(), count))
        questions = [Question(q.text, tuple(turn.text for turn in q.evidence)) for q in sample]
        yield Collection([Text(text, date) for date, text in each.sessions.items()], questions)


def code(folder, count):
    """ "What does Class.method do?" for the methods whose name and class occur once. Each must be shown to its end."""
    texts, methods = _files(folder, "*.py"), {}
    for each in texts:
        lines = each.text.split("\n")
        for owner in (node for node in ast.walk(ast.parse(each.text)) if isinstance(node, ast.ClassDef)):
            for node in (node for node in owner.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
                body = lines[node.lineno - 1 : node.end_lineno]
                methods.setdefault(f"{owner.name}.{node.name}", []).append(body)
    questions = [
        Question(f"What does {name} do?", ("\n".join(bodies[0]),), must_be_whole=True)
        for name, bodies in methods.items()
        if len(bodies) == 1 and 3 <= len(bodies[0]) <= LONGEST_METHOD
    ]
    return Collection(texts, _sample(questions, count))


def sections(folder, count):
    """Asks for a section of a Markdown file by its heading and the file's title. The evidence is its paragraphs."""
    texts, questions = _files(folder, "*.md"), []
    for each in texts:
        prose = re.sub(r"(?ms)^ *```.*?^ *```", "", each.text)
        _, *parts = re.split(r"(?m)^#+ +(.*)", prose)
        titles, bodies = [title.strip() for title in parts[::2]], parts[1::2]
        for title, body in zip(titles[1:], bodies[1:], strict=True):
            paragraphs = [part for part in re.split(r"\n\s*\n", body) if len(part) >= 40]
            if paragraphs and len(body) < 2000 and titles.count(title) == 1:
                questions.append(Question(f"What does {titles[0]} say about {title}?", tuple(paragraphs)))
    return Collection(texts, _sample(questions, count))


def rows(folder, count):
    """Asks for a cell of a Markdown table by its column and its row's first cell. The evidence is row and header."""
    texts, questions, chance = _files(folder, "*.md"), [], random.Random(0)
    everything = "".join(each.text for each in texts)
    for table in re.findall(r"(?m)^\|.*\|\n\|[-:| ]+\|\n(?:\|.*\|\n)+", everything):
        header, _, *lines = table.splitlines()
        columns = [cell.strip() for cell in header.strip("|").split("|")]
        for line in chance.sample(lines, min(len(lines), 5)):
            name = line.split("|")[1].strip()
            if len(columns) > 1 and len(name) > 3 and len(re.findall(rf"\| *{re.escape(name)} *\|", everything)) == 1:
                questions.append(Question(f"What is the {chance.choice(columns[1:])} of {name}?", (line, header)))
    return Collection(texts, _sample(questions, count))


def _files(folder, pattern):
    paths = sorted(Path(folder).rglob(pattern))
    return [Text(path.read_text("utf-8"), path.relative_to(Path(folder).parent).as_posix()) for path in paths]


def _sample(questions, count):
    return random.Random(0).sample(questions, min(count, len(questions)))


def _ids(nested):
    if isinstance(nested, dict | list):
        return [each for part in (nested.values() if isinstance(nested, dict) else nested) for each in _ids(part)]
    return [] if nested is None else [nested]


def _spaced(text):
    return " ".join(text.split())
