"""`tieredkv serve --documents`: the wait for a first token with few files and with many, and the cost of a start.

Each file is a stretch of the text with one fact in it. Both servers are asked for the same facts.
"""

import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import make_parser, verdict
from records import Recorder
from serving import MODEL, launched, user

from tieredkv.cli.inputs import read_text
from tieredkv.collection.collection import Collection
from tieredkv.collection.mirror import Options

FEW = 50


def ship(number):
    chance = random.Random(number)
    return "".join(chance.choice("bdfgklmnprstvz") + chance.choice("aeiou") for _ in range(4)).title()


def write(folder, number, text, size):
    start = random.Random(number).randrange(len(text) - size)
    fact = f"\n\nThe ship {ship(number)} leaves from pier {number + 100}.\n\n"
    path = folder / str(number // FEW) / f"{number}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text[start : start + size // 2] + fact + text[start + size // 2 : start + size], "utf-8")


def question(number):
    return [user(f"From which pier does the ship {ship(number)} leave?")]


def start(folder, states):
    """The seconds that its part of a start takes, and the files that it opens, as Python's audit events tell."""
    opened = set()
    sys.addaudithook(lambda event, given: event == "open" and opened.add(str(given[0])))
    began = time.perf_counter()
    Collection([str(folder)], Options(states / "documents", print)).refresh()
    return time.perf_counter() - began, sum(path.startswith(str(folder)) for path in list(opened))


def measure(args, text, files):
    with tempfile.TemporaryDirectory() as temporary:
        folder, states = Path(temporary, "files"), Path(temporary, "states")
        for number in range(files):
            write(folder, number, text, args.size)
        first, second = start(folder, states), start(folder, states)
        options = ["--model", args.model, "--memory", args.memory, "--device", args.device]
        with launched([*options, "--documents", str(folder), "--state-dir", str(states)]) as server:

            def wait(number):
                time.sleep(args.pause)
                return server.ask(question(number), 1)[1]

            quiet = [wait(number) for number in range(1 + args.questions)][1:]
            busy, found = [], 0
            for number in range(FEW - args.questions, FEW):
                write(folder, random.Random(-number).randrange(files), text, args.size + 1)
                busy.append(wait(number))
            for number in range(args.questions):
                reply = server.client.post("/chat/completions", json={"messages": question(number), "max_tokens": 1})
                found += any(ship(number) in source["text"] for source in reply.json()["sources"])
    return {
        "seconds to the first token": median(quiet),
        "the same while files change": median(busy),
        f"questions whose fact was shown, of {args.questions}": found,
        "seconds of the first indexing": first[0],
        "files that it opened": first[1],
        "seconds of a second start, without the model": second[0],
        "files that a second start opened": second[1],
    }


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name, a folder or a GGUF file")
    parser.add_argument("--files", type=int, default=5000, help=f"to compare with {FEW}")
    parser.add_argument("--size", type=int, default=4000, help="characters of each file")
    parser.add_argument("--questions", type=int, default=20, choices=range(1, FEW // 2), metavar="N")
    parser.add_argument("--pause", type=float, default=0.5, help="seconds before each question")
    parser.set_defaults(memory="adaptive:budget=auto")
    args = parser.parse_args(arguments)
    recorder = Recorder("serving_documents", args)

    text = read_text(args.text)[args.skip :]
    few, many = (measure(args, text, files) for files in (FEW, args.files))
    for files, figures in ((FEW, few), (args.files, many)):
        labelled = {f"{files:,} files: {label}": figure for label, figure in figures.items()}
        recorder.save(f"{recorder.part('model', 'memory')} | {files} files", labelled)
    wait, opened = "seconds to the first token", "files that a second start opened"
    met = [verdict("many / few", many[wait] / few[wait], at_most=1.2), verdict(opened, many[opened], at_most=0)]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
