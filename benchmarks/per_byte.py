"""KL, recall and quotation for each memory. Each row is a record of its own, so a run leaves the others as they are."""

import argparse
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
import records
from common import SMOLLM, add_row_options, load, read_tokens, row_name
from four_bits import FourBits
from tables import FULL

from tieredkv.evaluate import recall
from tieredkv.evaluate.reader import Reader, divergence
from tieredkv.session.sampling import log_softmax
from tieredkv.session.turn import CHUNK


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("texts", nargs="+", type=Path)
    add_row_options(parser, SMOLLM)
    add("--length", type=int, default=2048, help="tokens of a passage")
    add("--skip", type=int, default=30_000, help="characters of front matter to pass over")
    add("--passages", type=int, help="take only so many of the passages, for a large model")
    add("--reuse", action="store_true", help="keep the full cache's row, if it is of these tokens")
    add("--no-kl", action="store_true", help="measure recall and quotation alone")
    args = parser.parse_args(arguments)
    if args.passages is not None and not 1 <= args.passages <= (most := recall.passages_needed(args.length)):
        parser.error(f"--passages must be from 1 to {most} at this length")
    return args


def second_half(model, ids, spec):
    """Log-probabilities after each token of the second half."""
    reader, half = Reader(model, spec, len(ids)), len(ids) // 2
    reader.prefill(ids[:half].tolist())
    pieces = (ids[start : start + CHUNK] for start in range(half, len(ids), CHUNK))
    return np.concatenate([log_softmax(reader.read(piece)) for piece in pieces])


def main(arguments=None):
    args = parse_arguments(arguments)
    recorder, runtime = records.Recorder("per_byte", args), load(args)

    tokenizer, needed = runtime.tokenizer, recall.passages_needed(args.length)
    each = -(-needed // len(args.texts)) * args.length
    texts = {path.name: read_tokens(tokenizer, path, args.skip, each) for path in args.texts}
    passages = recall.make_passages(tokenizer, np.concatenate([*texts.values()]), args.length, runtime.trained_length)
    count = args.passages or needed
    passages = [passages[index * needed // count] for index in range(count)]
    has_full = args.length <= runtime.trained_length
    scored = {name: ids[: args.length] for name, ids in texts.items() if has_full and not args.no_kl}
    task = {"texts": {name: ids.tolist() for name, ids in scored.items()}, "passages": [*map(asdict, passages)]}
    setting = f"{recorder.part('model', 'length')} tokens" + f", {count} of {needed} passages" * (count < needed)
    digests = {  # rows of one table must agree in them
        "tokens": records.digest([{key: passage[key] for key in ("ids", "facts")} for passage in task["passages"]]),
        "cues": records.digest([passage["quotations"] for passage in task["passages"]]),
    }
    if args.task:
        args.task.write_text(json.dumps(task | {"setting": setting, "digests": digests}))
        return

    reference = cache(lambda text: second_half(runtime, scored[text], None))

    def save(row, model, spec):
        compared = {} if row == FULL else scored
        kl = {
            text: divergence(reference(text), second_half(model, ids, spec)).mean().item()
            for text, ids in compared.items()
        }
        result = recall.measure(model, passages, spec)
        counts = records.recalled(result.recalled) | records.quoted(result.quoted)
        recorder.save(f"{setting} | {row}", {"MiB": result.nbytes / records.MIB, "kl": kl} | digests | counts)

    kept = records.load(args.results, "per_byte").get(f"{setting} | {FULL}", {}).get("figures", {})
    if has_full and not (args.reuse and digests.items() <= kept.items()):
        save(FULL, runtime, None)
    for spec in args.memories:
        save(row_name(spec, args), runtime, spec)
    for budget in args.four_bits:
        peer = FourBits(args.model, runtime, budget)
        save(peer.name, peer, None)


if __name__ == "__main__":
    main()
