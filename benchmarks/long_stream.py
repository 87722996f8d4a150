"""Cross-entropy far past the trained length, stretch by stretch, beside a window of the same size."""

import sys

from common import PYTHIA, WINDOW, compare_with_bar, make_parser, print_machine, read_tokens, verdict

from tieredkv.cli.loading import load_model


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default=PYTHIA, help="a name or a folder")
    parser.add_argument("--length", type=int, default=32_768, help="tokens")
    parser.add_argument("--stretch", type=int, default=8192, help="tokens that each figure is a mean over")
    parser.add_argument("--window", default=WINDOW, help="the baseline")
    args = parser.parse_args(arguments)
    print_machine(args.device)

    model, tokenizer = load_model(args.model, args.device, "float32")
    ids = read_tokens(tokenizer, args.text, args.skip, args.length)
    comparison = compare_with_bar(model, ids, [args.memory, args.window], with_full=False)
    memory, window = comparison.memories

    print(f"\n{args.model}, float32, trained on {comparison.trained_length:,} tokens; cross-entropy in nats")
    met = []
    for start in range(0, args.length - 1, args.stretch):
        end = min(start + args.stretch, args.length)
        ours, theirs = (trace.loss[start:end].mean().item() for trace in (memory, window))
        print(f"tokens {start:,} to {end:,}: {memory.name} {ours:.3f}, {window.name} {theirs:.3f}")
        met.append(verdict("below the window by", theirs - ours, at_least=0.02))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
