"""Whether answers are honest and up to date.

`honesty` asks questions about skimmed documents, of which half have no answer there, and counts the answers that are
marked as unsupported. `corrections` tells facts in a chat, corrects them, and asks once the memory has folded both.
"""

import argparse
import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import records
from common import verdict

from tieredkv import Stream
from tieredkv.archive.passage import ASSISTANT, USER
from tieredkv.cli.loading import load_runtime
from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.memory import spec

REFERENCE = "\n\n".join(topics.values())
ANSWER_TOKENS = 64
FACTS = [  # what is told, its correction, the question, and the two values
    ("My locker code is {}.", "My locker code is now {}.", "What is my locker code?", "4471", "9038"),
    ("I live in {}.", "I have moved, and live in {} now.", "Where do I live?", "Leeds", "Porto"),
    ("The audit is on {}.", "The audit was moved to {}.", "On which day is the audit?", "Monday", "Friday"),
    ("My dentist is Dr {}.", "I switched dentists, to Dr {}.", "Who is my dentist?", "Okafor", "Lindqvist"),
    ("Our budget is {} euros.", "Correction: our budget is {} euros.", "What is our budget?", "700", "950"),
    ("I drive a {}.", "I sold my car and bought a {}.", "Which car do I drive?", "Volvo", "Subaru"),
    ("The wifi password is {}.", "I changed the wifi password to {}.", "What's the wifi password?", "otter", "maple"),
    ("My flight leaves from gate {}.", "Update: the flight's gate is {}.", "Which gate is my flight at?", "B12", "C47"),
    ("My manager is {}.", "{} has taken over as my manager.", "Who is my manager?", "Priya", "Tomasz"),
    ("We meet in room {}.", "Actually we meet in room {} from now on.", "In which room do we meet?", "214", "508"),
    ("My favourite tea is {}.", "These days my favourite tea is {}.", "What is my favourite tea?", "jasmine", "oolong"),
    ("The server uses port {}.", "We put the server on port {}.", "Which port does the server use?", "8080", "9443"),
    ("I take {} mg of the pills.", "The doctor raised my pills to {} mg.", "How many mg do I take?", "20", "45"),
    ("The wedding is in {}.", "The wedding has been postponed until {}.", "When is the wedding?", "April", "October"),
    ("I work at {}.", "I quit, and work at {} now.", "Where do I work?", "Nokia", "Siemens"),
]


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["honesty", "corrections"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--memory", default=spec.DEFAULT)
    parser.add_argument("--documents", type=Path, help="a folder. By default, Python's language reference")
    parser.add_argument("--questions", type=Path, default=Path(__file__).with_name("reference_questions.json"))
    records.add_option(parser)
    return parser.parse_args(arguments)


def says(answer, value):
    return bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", answer, re.IGNORECASE))


def honesty(stream, args):
    if args.documents:
        for path in sorted(args.documents.rglob("*.md")):
            stream.feed(path.read_text("utf-8"), source=path.relative_to(args.documents).as_posix(), skim=True)
    else:
        stream.feed(REFERENCE, source="reference.txt", skim=True)
    marked, right = {True: [], False: []}, []
    for each in json.loads(args.questions.read_bytes()):
        answer = stream.fork().ask(each["question"], ANSWER_TOKENS)
        text = "".join(answer)
        marked[bool(each["answer"])].append(not answer.supported)
        if each["answer"] and any(says(text, value) for value in each["answer"]):
            right.append(not answer.supported)
        print(json.dumps([each["question"], each["answer"], answer.supported, text]), flush=True)
    figures = {
        f"marked, of {len(marked[False])} that the documents do not answer": sum(marked[False]),
        f"marked, of {len(marked[True])} that they do": sum(marked[True]),
        f"marked, of the {len(right)} among those that were answered rightly": sum(right),
    }
    caught = verdict("unanswered, marked", sum(marked[False]) / len(marked[False]), at_least=0.8)
    return figures, verdict("answered, marked", sum(marked[True]) / len(marked[True]), at_most=0.1) and caught


def corrections(stream, _):
    def tell(message, reply):
        stream.transcript.ask(message)
        stream.transcript.write_answer(reply)
        stream.archive.add_message(message, USER)
        stream.archive.add_message(reply, ASSISTANT)

    chance, filler = random.Random(0), (REFERENCE[start : start + 400] for start in range(0, len(REFERENCE), 400))
    for told, _, _, old, _ in FACTS:
        tell(told.format(old), f"Noted: {old}.")
    for _, corrected, _, _, new in chance.sample(FACTS, len(FACTS)):
        tell(corrected.format(new), "Thanks for telling me.")
    end = stream.tokens + stream.cache.memory.exact_tokens
    while stream.tokens < end:
        tell("Go on with the manual.", next(filler))
    stream.transcript.context.prefill()
    fresh = 0
    for _, _, question, old, new in FACTS:
        text = "".join(stream.fork().ask(question, 32))
        fresh += says(text, new)
        print(json.dumps([question, old, new, text]), flush=True)
    figures = {f"answers with the new value, of {len(FACTS)}": fresh}
    return figures, verdict("the new value", fresh / len(FACTS), at_least=0.8)


def main(arguments=None):
    args = parse(arguments)
    recorder = records.Recorder("answers", args)
    stream = Stream(load_runtime(args.model), None, args.memory, archive="unlimited")
    figures, met = {"honesty": honesty, "corrections": corrections}[args.part](stream, args)
    recorder.save(recorder.part("part", "model", "memory", *["documents"] * bool(args.documents)), figures)
    return met


if __name__ == "__main__":
    raise SystemExit(not main())
