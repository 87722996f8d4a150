"""Cross-entropy far past the trained length, stretch by stretch, beside a window of the same size."""

import sys

from common import PYTHIA, WINDOW, compare_with_bar, make_parser, read_tokens, verdict
from records import Recorder

from tieredkv.cli.loading import load_model


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default=PYTHIA, help="a name or a folder")
    parser.add_argument("--length", type=int, default=32_768, help="tokens")
    parser.add_argument("--stretch", type=int, default=8192, help="tokens that each figure is a mean over")
    parser.add_argument("--window", default=WINDOW, help="the baseline")
    args = parser.parse_args(arguments)
    recorder = Recorder("long_stream", args)

    model, tokenizer = load_model(args.model, args.device, "float32")
    ids = read_tokens(tokenizer, args.text, args.skip, args.length)
    comparison = compare_with_bar(model, ids, [args.memory, args.window], with_full=False)
    stretches = [(start, min(start + args.stretch, args.length)) for start in range(0, args.length - 1, args.stretch)]
    ours, window = losses = [
        {f"{start:,} to {end:,}": trace.loss[start:end].mean().item() for start, end in stretches}
        for trace in comparison.memories
    ]
    for trace, figures in zip(comparison.memories, losses, strict=True):
        recorder.save(f"{recorder.part('model', 'text')}, float32 | {trace.name}", figures)
    met = [verdict(f"{each}: below the window by", window[each] - ours[each], at_least=0.02) for each in ours]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
