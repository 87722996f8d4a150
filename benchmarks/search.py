"""How much of the evidence the search shows, beside plain BM25 with as many tokens. It runs no language model."""

import argparse
import sysconfig
import time
from functools import cache
from pathlib import Path
from statistics import fmean

import evidence
import records
from bm25 import BM25
from common import verdict
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tieredkv.archive import semantic
from tieredkv.archive.archive import Archive
from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.session.retrieval import MOST_TOKENS, Question, retrieve

CHUNKS = (300, 600, 1200)  # characters. BM25 is reported with the size that suits each set best


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--beam", type=Path, help="beam.json")
    parser.add_argument("--locomo", type=Path, help="locomo.json")
    parser.add_argument("--code", type=Path, default=Path(sysconfig.get_path("stdlib"), "email"), help="of Python")
    parser.add_argument("--docs", type=Path, help="a folder of Markdown files")
    parser.add_argument("--questions", type=int, default=60, help="of each kind that is made by rule or drawn")
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    records.add_option(parser)
    return parser.parse_args(arguments)


def question_sets(args):
    """Each has a name, collections, and whether its texts are skimmed."""
    if args.beam:
        yield "BEAM, facts", list(evidence.beam(args.beam, facts=True)), False
        yield "BEAM, the rest", list(evidence.beam(args.beam, facts=False)), False
        yield "BEAM, facts, as one file", [*map(evidence.as_one_file, evidence.beam(args.beam, facts=True))], True
    if args.locomo:
        yield "LoCoMo", list(evidence.conversations(args.locomo, args.questions // 10)), False
    yield "methods", [evidence.code(args.code, args.questions)], True
    if args.docs:
        yield "sections", [evidence.sections(args.docs, args.questions)], True
        yield "rows of tables", [evidence.rows(args.docs, args.questions)], True


def measure(collections, is_skimmed, count_tokens):
    scores, tokens, seconds = [], [], []
    for collection in collections:
        archive = Archive()
        for each in collection.texts:
            if each.speaker:
                archive.add_message(each.text, each.speaker, defer=True)
            else:
                archive.add(each.text, each.source, skimmed=is_skimmed)
        archive.close()
        for question in collection.questions:
            started = time.process_time()
            found = retrieve(Question(question.text), archive, MOST_TOKENS, count_tokens).passages or []
            seconds.append(time.process_time() - started)
            scores.append(question.score([passage.text for passage in found]))
            tokens.append(sum(count_tokens(passage.text) for passage in found))
    peers = [peer(collections, size, fmean(tokens), count_tokens) for size in CHUNKS]
    return {"questions": len(scores), "tokens": fmean(tokens), "ours": fmean(scores), "BM25": max(peers)} | {
        "CPU seconds": fmean(seconds)
    }


def peer(collections, size, tokens, count_tokens):
    scores = []
    for collection in collections:
        index = BM25([each.text for each in collection.texts], size)
        scores += [each.score(index.search(each.text, tokens, count_tokens)) for each in collection.questions]
    return fmean(scores)


def main(arguments=None):
    args = parse(arguments)
    local = Path(args.tokenizer, "tokenizer.json")
    tokenizer = Tokenizer.from_file(str(local) if local.exists() else hf_hub_download(args.tokenizer, local.name))
    count_tokens = cache(lambda text: len(tokenizer.encode(text)))
    setting = "with the extra `search`" if semantic.is_wanted() else "by words alone"
    recorder, met = records.Recorder("search", args), True
    for name, collections, is_skimmed in question_sets(args):
        figures = measure(collections, is_skimmed, count_tokens)
        recorder.save(f"{setting} | {name}", figures)
        met &= verdict(f"{name}, above BM25", figures["ours"] - figures["BM25"], at_least=0)
    return met


if __name__ == "__main__":
    raise SystemExit(not main())
