"""KL, recall and quotation for each memory. Each row is a record of its own, so a run leaves the others as they are.

The targets go by how many times smaller the memory is than the full cache. They were set for SmolLM2-135M.
"""

import json
import math
import sys
from dataclasses import asdict
from functools import cache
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
from tieredkv.memory.spec import parse
from tieredkv.runtimes.transformers import trained_length
from tieredkv.session.turn import CHUNK

RELEASED = "heads=retrieval"  # the option that gives `adaptive` its rule from before the scorer
# By compression: the least shares of the full cache's counts, and the greatest KL.
TARGETS = {8: {"quoted": 0.95}, 16: {"quoted": 0.9, "recalled": 0.7, "kl": 0.03}, 32: {"quoted": 0.7, "recalled": 0.45}}


def second_half(model, ids, spec):
    """Log-probabilities after each token of the second half."""
    reader, half = Reader(model, spec), len(ids) // 2
    for piece in ids[:half].split(CHUNK):
        reader.read(piece, last_only=True)
    return torch.cat([reader.read(piece).log_softmax(-1, dtype=torch.float32) for piece in ids[half:].split(CHUNK)])


def judge(rows, memory, window):
    ours, full = rows[memory], rows.get(FULL)
    met = [verdict(f"{memory}: bytes / {window}", ours["MiB"] / rows[window]["MiB"], at_most=1)] if window else []
    if not full:
        if window:
            met.append(verdict(f"recalled / {window}", ours["recalled"] / max(1, rows[window]["recalled"]), at_least=2))
        return all(met)
    times = 2 ** round(math.log2(full["MiB"] / ours["MiB"]))
    print(f"{memory}, at about {times:g}x" + ("" if times in TARGETS else ", has no targets"), flush=True)
    for key, target in TARGETS.get(times, {}).items():
        if key == "kl":
            met += [verdict(f"{text}: KL", kl, at_most=target) for text, kl in ours["kl"].items()]
        else:
            met.append(verdict(f"{key} / {FULL}", ours[key] / max(1, full[key]), at_least=target))
    if times == 8 and memory.startswith("adaptive") and "heads=" not in memory:
        same = (name for name, row in rows.items() if round(row["MiB"], 1) == round(ours["MiB"], 1))
        if not (released := next((rows[name] for name in same if RELEASED in name), None)):
            print(f"  recall and KL: not judged, with no row for {memory},{RELEASED}", flush=True)
            return all(met)
        met.append(verdict(f"recalled, less {RELEASED}'s", ours["recalled"] - released["recalled"], at_least=0))
        for text in ours["kl"].keys() & released["kl"].keys():
            met.append(verdict(f"{text}: KL / {RELEASED}'s", ours["kl"][text] / released["kl"][text], at_most=1))
    return all(met)


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default=SMOLLM, help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="of the weights and the memory")
    parser.add_argument("--length", type=int, default=2048, help="tokens")
    parser.add_argument("--beside", nargs="*", default=[], help="other memories")
    parser.add_argument("--window", default=WINDOW, help="the baseline of the same size, or none")
    parser.add_argument("--reuse", action="store_true", help="keep the full cache's and windows' rows of these tokens")
    parser.add_argument("--task", type=Path, help="only write the tokens to this file, for peers.py")
    parser.add_argument("--no-kl", action="store_true", help="measure recall and quotation alone")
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
    digests = {  # rows of one table must agree in them
        "tokens": records.digest([{key: passage[key] for key in ("ids", "facts")} for passage in task["passages"]]),
        "cues": records.digest([passage["quotations"] for passage in task["passages"]]),
    }
    if args.task:
        task |= {"model": args.model, "dtype": args.dtype, "setting": setting, "digests": digests}
        args.task.write_text(json.dumps(task))
        return True

    def kept():
        rows = tables.rows_of(tables.grouped(records.load(args.results, "per_byte"), tables.setting).get(setting, {}))
        return {name: row for name, row in rows.items() if row.get("tokens") == digests["tokens"]}

    def is_reusable(spec):
        row = kept().get(spec or FULL, {})
        is_fixed = spec is None or (spec.startswith("sink") and row.get("kl", {}).keys() >= scored.keys())
        return args.reuse and is_fixed and row.get("cues") == digests["cues"]

    reference = cache(lambda text: second_half(model, scored[text], None))
    memory, *beside = (str(parse(spec)) for spec in (args.memory, *args.beside))
    window = None if args.window == "none" else str(parse(args.window))
    for spec in dict.fromkeys([None] * has_full + [memory, *filter(None, [window]), *beside]):
        if is_reusable(spec):
            continue
        kl = {
            text: F.kl_div(second_half(model, ids, spec), reference(text), None, None, "batchmean", True).item()
            for text, ids in scored.items()
            if spec
        }
        result = recall.measure(model, passages, spec)
        counts = records.recalled(result.recalled) | records.quoted(result.quoted)
        recorder.save(f"{setting} | {spec or FULL}", {"MiB": result.nbytes / records.MIB, "kl": kl} | digests | counts)
    return judge(kept(), memory, window)


if __name__ == "__main__":
    sys.exit(not main())
