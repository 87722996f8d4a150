"""What the memory and the archive each add, on LoCoMo's questions about long conversations.

Every question is asked on a fork, after the whole text has been read.
"""

import argparse
import statistics
import zlib
from dataclasses import replace
from pathlib import Path

import locomo
import records
from common import verdict

from tieredkv import Stream
from tieredkv.archive import semantic
from tieredkv.archive.archive import DEFAULT_SIZE
from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.evaluate.tokens import plain_tokens
from tieredkv.memory import spec
from tieredkv.runtimes.loading import load_runtime
from tieredkv.session.retrieval import quoted

MEMORY, BOTH, WINDOW = "memory alone", "memory and archive", "window and archive"
FOUND, GOLD, FULL = "found passages alone", "gold evidence alone", "full cache"
EVIDENCE = "(share of the evidence found)"
ANSWER_TOKENS = 40


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("file", help="locomo.json")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--memory", default=spec.DEFAULT)
    parser.add_argument("--window", default="sink:4,4092", help="the memory of the row with a window")
    parser.add_argument("--conversations", type=int, nargs="+", default=[2, 3], help="0 and 1 served to tune")
    parser.add_argument("--single-hop", type=int, default=27, help="questions from each conversation")
    parser.add_argument("--others", type=int, default=7, help="the same, for each other category")
    parser.add_argument("--rows", nargs="+", default=[MEMORY, BOTH, WINDOW, FOUND, GOLD], help=f"or {FULL!r}")
    parser.add_argument("--tokens", type=int, help="keep only the sessions that fit so many tokens")
    parser.add_argument("--states", type=Path, help="a folder that keeps what was read, for later runs")
    records.add_option(parser)
    return parser.parse_args(arguments)


def having_read(runtime, memory, conversation, folder):
    text = "".join(conversation.sessions.values())
    path = folder and folder / f"{zlib.crc32(f'{runtime.name} {memory} {text}'.encode())}.tkv"
    if path and path.exists():
        return Stream.load(runtime, None, path)
    stream = Stream(runtime, None, memory, archive=DEFAULT_SIZE)
    for date, text in conversation.sessions.items():
        stream.feed(text, source=date)
    if path:
        stream.save(path)
    return stream


def fitting(conversation, tokenizer, room):
    count = 0
    for text in conversation.sessions.values():
        if (room := room - len(plain_tokens(tokenizer, text))) < 0:
            break
        count += 1
    return conversation.first(count)


def asked(stream, question, has_archive=True, shown=()):
    stream = stream.fork()
    if not has_archive:
        stream.resize_archive(None)
    if question.before:
        "".join(stream.ask(question.before, ANSWER_TOKENS))
    answer = stream.ask(quoted(shown, question=question.text) + question.text, ANSWER_TOKENS)
    for _ in answer:
        if locomo.score(answer.text, question.answer) == 1:  # the rest cannot change that
            break
    return answer.text, answer.passages


def answers(streams, question, rows):
    """The passages that are shown alone are those that the memory was shown, and come with no earlier turn."""
    alone = replace(question, before=None)
    if BOTH in rows or (question.before and FOUND in rows):
        both, passages = asked(streams[BOTH], question)
    else:
        passages = streams[BOTH].fork().ask(question.text).passages
    ways = {
        MEMORY: lambda: asked(streams[BOTH], question, has_archive=False)[0],
        BOTH: lambda: both,
        WINDOW: lambda: asked(streams[WINDOW], question)[0],
        FOUND: lambda: asked(streams[GOLD], alone, shown=passages)[0],
        GOLD: lambda: asked(streams[GOLD], alone, shown=question.evidence[::-1])[0],
        FULL: lambda: asked(streams[FULL], question, has_archive=False)[0],
    }
    shown = "".join(passage.text for passage in passages)
    found = statistics.mean(each.text.strip()[-40:] in shown or each.text[:40] in shown for each in question.evidence)
    return {row: ways[row]() for row in rows}, found


def measure(options):
    """For each conversation and row, the figures: among them every question's score, by category."""
    runtime = load_runtime(options.model)
    counts = dict.fromkeys([*locomo.CATEGORIES.values(), locomo.FOLLOW_UP], options.others)
    counts["single-hop"] = options.single_hop
    conversations = locomo.load(options.file)
    for number in options.conversations:
        conversation = conversations[number]
        if options.tokens:
            conversation = fitting(conversation, runtime.vocabulary, options.tokens)
        elif FULL in options.rows:  # with room for a question
            conversation = fitting(conversation, runtime.vocabulary, runtime.trained_length - 256)
        specs = {BOTH: options.memory, WINDOW: options.window, FULL: "exact"}
        wanted = [row for row in specs if row == BOTH or row in options.rows]
        streams = {row: having_read(runtime, specs[row], conversation, options.states) for row in wanted}
        sizes = {row: {"bytes": stream.cache.nbytes} for row, stream in streams.items()}
        sizes[MEMORY] = sizes[BOTH]
        streams[GOLD], scores = Stream(runtime, None, options.memory), {}
        for question in conversation.sample(counts):
            given, found = answers(streams, question, options.rows)
            marks = {row: locomo.score(text, question.answer) for row, text in given.items()} | {EVIDENCE: found}
            for row, mark in marks.items():
                scores.setdefault(row, {}).setdefault(question.category, []).append(round(mark, 3))
        for row, each in scores.items():
            yield number, row, {"tokens": streams[BOTH].tokens, **sizes.get(row, {}), "scores": each}


def judge(scores):
    """`scores` are by category, and then by row."""
    table = {name: {row: statistics.mean(each) for row, each in rows.items()} for name, rows in scores.items()}
    single, met = table.get("single-hop", {}), True
    if single.get(GOLD) and BOTH in single:
        met &= verdict("single-hop, against the gold evidence", single[BOTH] / single[GOLD], at_least=0.9)
    for name, column in table.items():
        if MEMORY in column and BOTH in column:
            met &= verdict(f"{name}, gain over the memory alone", column[BOTH] - column[MEMORY], at_least=0.001)
    return met


def main(arguments=None):
    options = parse(arguments)
    options.search = "words and meaning" if semantic.is_wanted() else "words alone"
    recorder = records.Recorder("questions", options)
    extent = "cut to the trained length" if FULL in options.rows else "whole"
    if options.tokens:
        extent = f"cut to {options.tokens} tokens"
    scores = {}
    setting = f"{recorder.part('model', 'memory')}, search by {options.search}, conversations {extent}"
    for number, row, figures in measure(options):
        recorder.save(f"{setting} | conversation {number} | {row}", figures)
        for category, more in figures["scores"].items():
            scores.setdefault(category, {}).setdefault(row, []).extend(more)
    return judge(scores)


if __name__ == "__main__":
    raise SystemExit(not main())
