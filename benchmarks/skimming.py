"""An archive of a million tokens: its answers, its speed and its size. With `--parts folder`, one of 700 MB."""

import argparse
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import planting
import records
from common import verdict

from tieredkv import Stream
from tieredkv.archive import semantic
from tieredkv.archive.archive import DEFAULT_SIZE
from tieredkv.cli.inputs import read_text
from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.memory import spec
from tieredkv.runtimes.loading import load_runtime

PARTS = ("speed", "facts", "turns")
ANSWER_TOKENS = 32
BARE_PASSAGE = 1000  # characters in a row of the bare index

WORDS, FILE_BYTES = 200_000, 50_000  # of a generated folder's vocabulary, and of each of its files
TOLD = "My lock code is 4821."
# By the ranks of their words. The first is in almost every passage, the 10th in a third, and the 100th in 1 of 25.
QUERIES = {"rare words": (20_000, 50_000), "mixed words": (2, 40, 700, 9000), "the commonest words": (1, 2, 3, 5, 8)}


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("texts", nargs="*", help="for every part but folder")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--memory", default=spec.DEFAULT)
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the short text has a hundredth of them")
    parser.add_argument("--facts", type=int, default=64)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--seed", type=int, default=2, help="0 and 1 served to tune")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=[*PARTS, "folder"])
    parser.add_argument("--megabytes", type=float, default=700, help="two more folders have a tenth and a hundredth")
    records.add_option(parser)
    options = parser.parse_args(arguments)
    if not options.texts and set(options.parts) != {"folder"}:
        parser.error("these parts need texts")
    return options


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


class Bench:
    def __init__(self, options):
        self.options, self.texts = options, [read_text(path) for path in options.texts]
        self.empty = Stream(load_runtime(options.model), None, options.memory)
        self.met = True

    def planted(self, tokens, count):
        sources = planting.haystack(self.texts, self.empty.runtime.vocabulary, tokens)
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
            opening = seconds(Stream.load, self.empty.runtime, None, paths[0])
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

    def folder(self):
        """Three sizes of folder, each skimmed into a saved chat by the command and then searched."""
        vocabulary, options = _vocabulary(), self.options
        with tempfile.TemporaryDirectory() as root:
            states, skims = [Path(root, f"{share}.tkv") for share in (1, 10, 100)], []
            for state in states:
                documents = state.with_suffix("")
                files = _generate(documents, options.megabytes * 1e6 / int(state.stem), vocabulary)
                chat = self.empty.fork()
                chat.resize_archive(DEFAULT_SIZE)
                "".join(chat.ask(TOLD, 2))
                chat.save(state)
                skims.append(_command("run", documents, "--skim", "--state", state, "--model", options.model))
                skims[-1]["files"] = files
            searches = {}
            for name, ranks in QUERIES.items():
                query = " ".join(vocabulary[rank - 1] for rank in ranks)
                rounds = [[_command("search", state, query)["cpu"] for state in states[::2]] for _ in range(5)]
                searches[name] = [*map(statistics.median, zip(*rounds, strict=True))]
            streams = [Stream.load(self.empty.runtime, None, state) for state in states[::2]]
            saves = [[_save_a_turn(*each) for each in zip(streams, states[::2], strict=True)] for _ in range(9)]
            kept = [name for name in streams[0].sources if name.endswith(".txt")]
            is_told = json.loads(_command("search", states[0], "my lock code", "--json")["out"])[0]["text"] == TOLD
            index_bytes = sum(file.stat().st_size for file in Path(root).glob("1.tkv.*/*"))
            figures = {"state bytes": states[0].stat().st_size, "index bytes": index_bytes, "files": skims[0]["files"]}
        self.met &= verdict("files and messages that are lost", figures["files"] - len(kept) + (not is_told), at_most=0)
        self.met &= verdict("peak memory, over a tenth's", skims[0]["peak"] / skims[1]["peak"], at_most=1.5)
        for name, (large, small) in searches.items():
            self.met &= verdict(f"a search for {name}, over a hundredth's", large / small, at_most=3)
        figures |= {"files kept": len(kept), "chat kept": is_told, "search seconds": searches}
        figures |= {"skim seconds": [each["cpu"] for each in skims[:2]], "peak": [each["peak"] for each in skims[:2]]}
        return figures | {"save seconds": [*map(statistics.median, zip(*saves, strict=True))]}


def _vocabulary():
    """Made-up words, the shorter ones first. None is a stop word, so the search cannot leave the commonest out."""
    syllables = [first + second for first in "bdfgklmnprstvz" for second in "aiou"]
    words = []
    for number in range(WORDS):
        word, rest = "k", number + 1
        while rest:
            rest, digit = divmod(rest - 1, len(syllables))
            word = syllables[digit] + word
        words.append(word)
    return np.array(words, object)


def _generate(folder, nbytes, vocabulary):
    """Files of sentences whose words follow Zipf's law, a hundred to a subfolder. Returns how many."""
    chance, shares = np.random.default_rng(0), np.cumsum(1 / np.arange(1, WORDS + 1))
    files = max(round(nbytes / FILE_BYTES), 1)
    followed = np.stack([vocabulary + gap for gap in (" ", ". ", ".\n\n")])
    for number in range(files):
        ranks = np.searchsorted(shares, chance.random(FILE_BYTES // 5) * shares[-1])
        words = followed[chance.choice(3, len(ranks), p=[0.93, 0.055, 0.015]), ranks]
        path = folder / str(number // 100) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(words.tolist())[:FILE_BYTES])
    return files


def _command(*arguments):
    """Its output, its CPU seconds and its peak memory in MiB, without the extra `search`, which would hide both.

    A small process starts it, because on Linux a child's peak begins at its parent's size.
    """
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(); print(sum(used[:2]), used.ru_maxrss)"
    )
    line = [sys.executable, "-c", measure, sys.executable, "-m", "tieredkv", *map(str, arguments)]
    done = subprocess.run(
        line, stdout=subprocess.PIPE, text=True, check=True, env=os.environ | {semantic.SWITCH: "words"}
    )
    out, _, usage = done.stdout.rstrip().rpartition("\n")
    cpu, peak = map(float, usage.split())
    return {"out": out, "cpu": cpu, "peak": peak / (records.MIB if sys.platform == "darwin" else 1024)}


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
    setting = f"{recorder.part('model', 'memory', 'tokens')} tokens, search by {options.search}"
    for part in options.parts:
        name = f"{recorder.part('model')}, a folder of {options.megabytes:g} MB" if part == "folder" else setting
        recorder.save(f"{name} | {part}", getattr(bench, part)())
    return bench.met


if __name__ == "__main__":
    raise SystemExit(not main())
