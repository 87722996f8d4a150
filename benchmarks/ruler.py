"""RULER's tasks that need no data set. Each score is kept as it comes, and a run goes on where the last one stopped."""

import json
import sys
from functools import partial
from pathlib import Path

import records
import ruler_samples
import ruler_scores
import tables
import torch
from common import make_parser, verdict
from products import widen_products
from tables import FULL

from tieredkv.cli.loading import load_model
from tieredkv.evaluate.reader import Reader
from tieredkv.memory.spec import parse
from tieredkv.session.turn import CHUNK

GRANITE = "ibm-granite/granite-4.0-350m"
TASKS = list(ruler_samples.NEW_TOKENS)


def answer(model, tokenizer, spec, sample):
    reader = Reader(model, spec)
    for piece in torch.tensor(sample["text"]).split(CHUNK):
        reader.read(piece, last_only=True)
    figures = {"MiB": reader.nbytes / records.MIB, "streams": True}
    return ruler_scores.score(lambda ids: reader.read(torch.tensor(ids), last_only=True), tokenizer, sample), figures


def judge(rows, memory):
    met, size = [], max(each["MiB"] for each in rows[memory].values())
    for name, row in rows.items():
        ours, theirs = ruler_scores.paired(rows[memory], row)
        is_rival = all(each["streams"] and each["MiB"] <= 1.01 * size for each in row.values())
        if name == FULL:
            met.append(verdict(f"score / {FULL}", ours / theirs if theirs else float("nan"), at_least=0.85))
        elif name.startswith(("kvpress", "sink")) and name != memory and is_rival:
            met.append(verdict(f"sum of scores, less that of {name}", ours - theirs, at_least=1e-6))
    return all(met)


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.set_defaults(memory="adaptive:budget=1024")
    parser.add_argument("--model", default=GRANITE, help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="of the weights and the memory")
    parser.add_argument("--length", type=int, default=16_384, help="tokens")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="the tasks")
    parser.add_argument("--samples", type=int, default=5, help="of each task")
    parser.add_argument("--chat", action="store_true", help="ask through the model's chat template")
    parser.add_argument("--beside", nargs="*", default=[], help="other memories")
    parser.add_argument("--no-full", action="store_true", help="do not run the full cache")
    parser.add_argument("--only-full", action="store_true", help="run the full cache alone")
    parser.add_argument(
        "--again", action="store_true", help="replace what is kept of --memory, as after a change to it"
    )
    parser.add_argument("--task", type=Path, help="only write the samples to this file, for peers.py")
    args = parser.parse_args(arguments)
    if args.length < ruler_samples.SHORTEST or args.samples < 1:
        parser.error(f"--length must be at least {ruler_samples.SHORTEST}, and --samples at least 1")
    memory, *beside = (str(parse(spec)) for spec in (args.memory, *args.beside))
    recorder = records.Recorder("ruler", args, (*records.PACKAGES, "lm_eval", "wonderwords"))

    model, tokenizer = load_model(args.model, args.device, args.dtype)
    samples = {task: ruler_samples.make(task, tokenizer, args.length, args.samples, args.chat) for task in args.tasks}
    setting = f"{recorder.part('model', 'dtype', 'length')} tokens" + ", chat template" * args.chat
    if args.task:
        args.task.write_text(
            json.dumps({"model": args.model, "dtype": args.dtype, "setting": setting, "ruler": samples})
        )
        return True

    widen_products(model)
    specs = [None] if args.only_full else [None] * (not args.no_full) + [memory, *beside]
    rows = {spec or FULL: partial(answer, model, tokenizer, spec) for spec in specs}
    ruler_scores.run(recorder, setting, samples, rows, [memory] * args.again)
    kept = tables.grouped(records.load(args.results, "ruler"), tables.setting)[setting]
    print(tables.markdown(list(tables.ruler(kept))))
    return args.only_full or judge(ruler_scores.by_memory(kept), memory)


if __name__ == "__main__":
    sys.exit(not main())
