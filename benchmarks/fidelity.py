"""KL from the full cache over the second half of each text, as a ratio to that of a window of the same size."""

import sys
from pathlib import Path

from common import SMOLLM, WINDOW, compare_with_bar, make_parser, read_tokens, verdict
from records import Recorder

from tieredkv.cli.loading import load_model
from tieredkv.evaluate.report import summarise


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default=SMOLLM, help="a name or a folder")
    parser.add_argument("--length", type=int, default=2048, help="tokens, within the trained length")
    parser.add_argument("--budget", type=int, default=256, help="the size, in tokens, that the memory must keep to")
    parser.add_argument("--window", default=WINDOW, help="the baseline")
    args = parser.parse_args(arguments)
    recorder = Recorder("fidelity", args)

    model, tokenizer = load_model(args.model, args.device, "float32")
    specs = [args.memory, f"evict:budget={args.budget}", args.window]
    met = []
    for path in args.texts:
        ids = read_tokens(tokenizer, path, args.skip, args.length)
        summary = summarise(compare_with_bar(model, ids, specs, with_full=True))
        memory, _, window = summary["memories"]
        if not window["kl"]:
            raise SystemExit("There is no ratio: the length must exceed the window and be within the trained length.")
        budget_bytes = summary["full"]["bytes"] * args.budget / args.length
        kl = {each["memory"]: each["kl"] for each in summary["memories"]}
        recorder.save(f"{recorder.part('model')}, float32, {args.length} tokens | {path.name}", kl)
        met += [
            verdict(f"KL of {memory['memory']} / {window['memory']}", memory["kl"] / window["kl"], at_most=0.5),
            verdict(f"nbytes / {args.budget} tokens of the full cache", memory["bytes"] / budget_bytes, at_most=1),
        ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
