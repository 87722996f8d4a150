"""KL and recall for each memory. Each row is a record of its own, so a run leaves the others as they are."""

import json
import sys
import zlib
from dataclasses import asdict
from pathlib import Path

import records
import tables
import torch
import torch.nn.functional as F
from common import SMOLLM, WINDOW, make_parser, read_tokens, verdict
from products import widen_products
from tables import FULL

from tieredkv.cli.loading import load_model
from tieredkv.evaluate import recall
from tieredkv.evaluate.reader import Reader
from tieredkv.runtimes.hf import trained_length
from tieredkv.spec import parse
from tieredkv.stream.stream import CHUNK


def second_half(model, ids, spec):
    """Log-probabilities after each token of the second half."""
    reader, half = Reader(model, spec), len(ids) // 2
    for piece in ids[:half].split(CHUNK):
        reader.read(piece, last_only=True)
    return torch.cat([reader.read(piece).log_softmax(-1, dtype=torch.float32) for piece in ids[half:].split(CHUNK)])


def judge(rows, presses, memory, window, recall_target):
    ours, met = rows[memory], [verdict(f"bytes / {window}", rows[memory]["MiB"] / rows[window]["MiB"], at_most=1)]
    baseline, least = (FULL, recall_target) if FULL in rows else (window, 2)
    met.append(verdict(f"recall / {baseline}", ours["recalled"] / max(1, rows[baseline]["recalled"]), at_least=least))
    if uniform := rows.get(f"{memory},heads=uniform"):
        met.append(verdict("recalled, less a uniform bank's", ours["recalled"] - uniform["recalled"], at_least=0))
    presses = [row for row in presses if round(row["MiB"], 1) == round(rows[window]["MiB"], 1)]
    for text, kl in ours["kl"].items():
        met.append(verdict(f"{text}: KL / {window}", kl / rows[window]["kl"][text], at_most=0.25))
        if uniform:
            met.append(verdict(f"{text}: KL / a uniform bank's", kl / uniform["kl"][text], at_most=1))
        if best := min((row["kl"][text] for row in presses if text in row["kl"]), default=None):
            met.append(verdict(f"{text}: KL / the best press of that size", kl / best, at_most=0.4))
    return all(met)


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default=SMOLLM, help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="of the weights and the memory")
    parser.add_argument("--length", type=int, default=2048, help="tokens")
    parser.add_argument("--beside", nargs="*", default=[], help="other memories")
    parser.add_argument("--window", default=WINDOW, help="the baseline of the same size")
    parser.add_argument("--recall-target", type=float, default=0.85, help="the least share of the full cache's")
    parser.add_argument("--task", type=Path, help="only write the tokens to this file, for peers.py")
    parser.add_argument("--no-kl", action="store_true", help="measure recall alone")
    args = parser.parse_args(arguments)
    recorder = records.Recorder("per_byte", args)

    model, tokenizer = load_model(args.model, args.device, args.dtype)
    widen_products(model)
    each = -(-recall.passages_needed(args.length) // len(args.texts)) * args.length
    texts = {path.name: read_tokens(tokenizer, path, args.skip, each) for path in args.texts}
    passages = recall.make_passages(tokenizer, torch.cat([*texts.values()]), args.length, trained_length(model))
    has_full = args.length <= trained_length(model)
    scored = {name: ids[: args.length] for name, ids in texts.items() if has_full and not args.no_kl}
    task = {"texts": {name: ids.tolist() for name, ids in scored.items()}, "passages": [*map(asdict, passages)]}
    setting = f"{recorder.part('model', 'dtype', 'length')} tokens"
    tokens = zlib.crc32(json.dumps(task["passages"]).encode())  # rows of one table must agree in it
    if args.task:
        task |= {"model": args.model, "dtype": args.dtype, "setting": setting, "tokens": tokens}
        args.task.write_text(json.dumps(task))
        return True

    references, rows = {name: second_half(model, ids, None) for name, ids in scored.items()}, {}
    memory, window, *beside = (str(parse(spec)) for spec in (args.memory, args.window, *args.beside))
    for spec in dict.fromkeys([None] * has_full + [memory, window, *beside]):
        kl = {
            text: F.kl_div(second_half(model, ids, spec), references[text], None, None, "batchmean", True).item()
            for text, ids in scored.items()
            if spec
        }
        result = recall.measure(model, passages, spec)
        row = {"MiB": result.nbytes / records.MIB, "kl": kl, "tokens": tokens} | records.recalled(result.recalled)
        rows[spec or FULL] = row
        recorder.save(f"{setting} | {spec or FULL}", row)
    kept = tables.grouped(records.load(args.results, "per_byte"), tables.setting)[setting]
    presses = [row for name, row in tables.rows_of(kept).items() if name.startswith("kvpress")]
    return judge(rows, presses, memory, window, args.recall_target)


if __name__ == "__main__":
    sys.exit(not main())
