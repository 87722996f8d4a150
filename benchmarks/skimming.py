"""An archive of a million tokens: its answers, its speed and its size."""

import argparse
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import planting
import records
from common import verdict

from tieredkv import Stream, spec
from tieredkv.archive import semantic
from tieredkv.archive.archive import DEFAULT_SIZE
from tieredkv.cli.inputs import read_text
from tieredkv.cli.loading import load_model
from tieredkv.cli.options import DEFAULT_MODEL

PARTS = ("speed", "facts", "turns")
ANSWER_TOKENS = 32
BARE_PASSAGE = 1000  # characters in a row of the bare index


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--memory", default=spec.DEFAULT)
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the short text has a hundredth of them")
    parser.add_argument("--facts", type=int, default=64)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--seed", type=int, default=2, help="0 and 1 served to tune")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    records.add_option(parser)
    return parser.parse_args(arguments)


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


class Bench:
    def __init__(self, options):
        self.options, self.texts = options, [read_text(path) for path in options.texts]
        self.empty = Stream(*load_model(options.model, None, options.dtype), options.memory)
        self.met = True

    def planted(self, tokens, count):
        sources = planting.haystack(self.texts, self.empty.tokenizer, tokens)
        return sources, planting.plant(sources, count, self.options.seed)

    def skimmed(self, sources):
        stream = self.empty.fork()
        stream.resize_archive(DEFAULT_SIZE)
        for name, text in sources.items():
            stream.feed(text, source=name, skim=True)
        stream.archive.close()
        return stream

    def speed(self):
        """The long and the short text take turns, and hold the same facts."""
        tokens = self.options.tokens
        (long, facts), (short, _) = self.planted(tokens, 16), self.planted(tokens // 100, 0)
        short["facts"] = "".join(_around(long[fact.source], fact.statement) for fact in facts)
        rounds = [(seconds(self.skimmed, long), seconds(_insert_bare, long)) for _ in range(5)]
        skim, bare = map(statistics.median, zip(*rounds, strict=True))
        streams = [self.skimmed(long), self.skimmed(short)]
        waits = [[seconds(_first_piece, stream.fork(), fact.question) for stream in streams] for fact in facts * 2]
        wait, short_wait = map(statistics.median, zip(*waits[len(facts) :], strict=True))
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, name) for name in ("long", "short")]
            streams[0].save(paths[0])
            size = paths[0].stat().st_size
            opening = seconds(Stream.load, self.empty.model, self.empty.tokenizer, paths[0])
            saves = [[_save_a_turn(*each) for each in zip(streams, paths, strict=True)] for _ in range(9)]
        save, short_save = map(statistics.median, zip(*saves, strict=True))
        self.met &= verdict("skimming, as a share of bare FTS5's speed", bare / skim, at_least=0.25)
        self.met &= verdict("bytes a token", size / tokens, at_most=12)
        self.met &= verdict("the first token's wait, long over short", wait / short_wait, at_most=1.5)
        times = {"skim": skim, "bare": bare, "wait": wait, "short wait": short_wait, "open": opening}
        return {"state bytes": size, "seconds": times | {"save": save, "short save": short_save}}

    def facts(self):
        sources, facts = self.planted(self.options.tokens, self.options.facts)
        stream, results = self.skimmed(sources), []
        for fact in facts:
            answer = stream.fork().ask(fact.question, ANSWER_TOKENS)
            is_right = fact.answer.lower() in "".join(answer).lower().replace(",", "")
            is_sourced = any(each.source == fact.source and fact.answer in each.text for each in answer.passages)
            results.append({"named": fact.is_named, "found": is_sourced, "right": is_right and is_sourced})
            if not results[-1]["right"]:
                print(f"  missed ({'found' if is_sourced else 'not found'}): {fact.statement} {answer.text!r}")
        self.met &= verdict(
            "answered, with the source", statistics.mean(each["right"] for each in results), at_least=0.95
        )
        groups = {"named": [each for each in results if each["named"]]}
        groups["described"] = [each for each in results if not each["named"]]
        return {
            name: {"asked": len(group)} | {key: sum(each[key] for each in group) for key in ("found", "right")}
            for name, group in groups.items()
        }

    def turns(self):
        """One conversation that keeps asking about one fact."""
        sources, (fact,) = self.planted(self.options.tokens // 100, 1)
        stream, firsts, answers = self.skimmed(sources), [], []
        ways = ["{}", "Remind me. {}", "I forgot again. {}", "Sorry, once more: {}", "{} Please be sure."]
        for turn in range(self.options.turns):
            answer = stream.ask(ways[turn % len(ways)].format(fact.question), ANSWER_TOKENS)
            answers.append("".join(answer))
            firsts.append(bool(answer.passages) and fact.statement in answer.passages[0].text)
        figures = {"turns": len(answers), "original first": sum(firsts), "looping": sum(map(_loops, answers))}
        self.met &= verdict("the original comes first", statistics.mean(firsts), at_least=1)
        self.met &= verdict("answers that loop", figures["looping"], at_most=0)
        return figures | {"right": sum(fact.answer in each for each in answers), "last answer": answers[-1]}


def _around(text, statement):
    at = text.index(statement)
    return text[max(0, at - 300) : at + 300] + "\n\n"


def _first_piece(stream, question):
    next(stream.ask(question), None)


def _save_a_turn(stream, path):
    stream.feed("One more line of text.\n")
    return seconds(stream.save, path)


def _insert_bare(sources):
    rows = ((text[at : at + BARE_PASSAGE],) for text in sources.values() for at in range(0, len(text), BARE_PASSAGE))
    with closing(sqlite3.connect(":memory:")) as database, database:
        database.execute("CREATE VIRTUAL TABLE passages USING fts5(text)")
        database.executemany("INSERT INTO passages VALUES (?)", rows)


def _loops(answer):
    """Whether some three words come three times."""
    words = answer.split()
    triples = list(zip(words, words[1:], words[2:], strict=False))
    return any(triples.count(triple) >= 3 for triple in triples)


def main(arguments=None):
    options = parse(arguments)
    options.search = "words and meaning" if semantic.is_wanted() else "words alone"
    recorder = records.Recorder("skimming", options)
    bench = Bench(options)
    setting = f"{recorder.part('model', 'dtype', 'memory', 'tokens')} tokens, search by {options.search}"
    for part in options.parts:
        recorder.save(f"{setting} | {part}", getattr(bench, part)())
    return bench.met


if __name__ == "__main__":
    raise SystemExit(not main())
