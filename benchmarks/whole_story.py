"""The loss of reference answers to questions about whole stories. Each row is a record, so a run leaves the others."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import records
from common import add_row_options, load, row_name
from four_bits import FourBits
from tables import FULL, NO_STORY, PASSAGES

from tieredkv.archive.archive import Archive
from tieredkv.archive.recall import recall
from tieredkv.evaluate import story
from tieredkv.evaluate.tokens import plain_tokens
from tieredkv.session.retrieval import MOST_TOKENS, quoted


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, help="squality.json")
    add_row_options(parser, "HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--stories", type=int, default=4, help="the first so many that are short enough")
    add("--length", type=int, default=7000, help="the most tokens of a story")
    add("--answers", type=int, default=3, help="for each story: the first answer to each of so many questions")
    add("--references", action="store_true", help="also the rows of the full cache and of no story")
    add("--passages", action="store_true", help="also the search's passages, with no memory of the story")
    return parser.parse_args(arguments)


def load_stories(args, runtime):
    """Each story's text, and its references."""
    stories = json.loads(args.data.read_bytes())
    short = [each for each in stories if len(plain_tokens(runtime.vocabulary, each["story"])) <= args.length]
    if len(short) < args.stories:
        raise SystemExit(f"{args.data} has {len(short)} stories of at most {args.length:,} tokens, not {args.stories}")
    return [
        (each["story"], [story.Reference(q["question"], q["answers"][0]) for q in each["questions"][: args.answers]])
        for each in short[: args.stories]
    ]


def found_passages(runtime, text, references):
    """For each question, a story that is only what the search finds for it."""
    archive = Archive()
    archive.add(text, "story.txt", skimmed=True)
    archive.close()

    def count(text):
        return len(plain_tokens(runtime.vocabulary, text))

    for each in references:
        passages, _ = recall(archive.index, each.question, MOST_TOKENS, count)
        yield story.prepare(runtime, quoted(passages).rstrip(), [each], runtime.trained_length)


def main(arguments=None):
    args = parse_arguments(arguments)
    recorder, runtime = records.Recorder("whole_story", args), load(args)
    texts = load_stories(args, runtime)
    stories = [story.prepare(runtime, text, references, args.length) for text, references in texts]
    task = [
        {"ids": each.ids, "opening": each.without_text().ids, "questions": [*map(asdict, each.questions)]}
        for each in stories
    ]
    setting = recorder.part("model", "stories") + (" story" if args.stories == 1 else " stories")
    digests = {"tokens": records.digest(task)}  # rows of one table must agree in it
    if args.task:
        args.task.write_text(json.dumps({"stories": task, "setting": setting, "digests": digests}))
        return

    def save(row, model, stories, spec):
        losses, sizes = zip(*(story.measure(model, each, spec) for each in stories), strict=True)
        figures = {"MiB": max(sizes) / records.MIB, "losses": [loss for each in losses for loss in each]}
        recorder.save(f"{setting} | {row}", figures | digests)

    # `exact` holds every token as the ordinary cache does, and reads twice as fast as llama.cpp's.
    if args.references:
        save(NO_STORY, runtime, [each.without_text() for each in stories], "exact")
        save(FULL, runtime, stories, "exact")
    for budget in args.four_bits:
        peer = FourBits(args.model, runtime, budget)
        save(peer.name, peer, stories, None)
    for spec in args.memories:
        save(row_name(spec, args), runtime, stories, spec)
    if args.passages:
        save(PASSAGES, runtime, [each for pair in texts for each in found_passages(runtime, *pair)], "exact")


if __name__ == "__main__":
    main()
