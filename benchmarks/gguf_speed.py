"""A GGUF file with the memory, against stock llama.cpp from the same build with the same file: the peer.

    gguf_speed.py 135M-Q8_0.gguf long.txt --kl-texts a.txt b.txt                every part
    gguf_speed.py 135M-Q8_0.gguf long.txt --parts decode --with ours dynamic    with speed.py's contenders, for the plot

`--memory` is judged, and a budget of 1,024 is reported beside it. Each part saves its figures as it ends, in place of
those of its last run. Contenders are speed.py's processes, and take turns in the same way.

prefill  All read the same ids: --read tokens in stretches, each at its median time, and 256 tokens after each stretch.
         A trial picks the peer's cache type, flash attention and batch size, for each of the two lengths.
peak     Ours reads to the last position in one process, and decodes a block at each position on the way. The figure is
         the process's resident peak since it began to read, libraries and mapped weights included.
decode   In each round every contender decodes a block of 32 tokens at every position. The figure is the median over
         rounds of a block's mean. Ours runs greedy `Stream.generate`, on from the memory that it saved at the position.
         The peer runs `llama_decode` and an argmax over the 32 tokens before the position, in a context of that size
         that was filled by repeating 64 real entries, with the fastest settings of a trial there. A full cache ends a
         block early after half a second. One read is the weights and the state, at the best bandwidth measured.
kl       From the peer with flash attention and an f16 cache: over up to four stretches that fit the memory, and over
         the second half of --kl-length tokens. Quantised activations make any two paths differ, so the peer's own
         figure, without flash attention, is the floor.
start    From `tieredkv run` to the first byte of its answer, with the file and with --model, after a run of each.
"""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

import gguf_kl
import gguf_start
import tables
import torch
from common import SMOLLM, make_parser, read_tokens, verdict
from gguf_schedule import GgufSchedule
from gguf_targets import KL_LENGTH, READ, measures
from records import PACKAGES, Recorder
from speed import Formatter, count, pieces
from speed_contender import BURST, GGUF, OURS, PEER, PIECE, STOCK, Setup

from tieredkv.runtimes.loading import load_runtime

POSITIONS = [256, 2048, 8192, 32768, 131072]
PARTS = ["prefill", "peak", "decode", "kl", "start"]


def parse(arguments):
    parser = make_parser(__doc__)
    parser.formatter_class = Formatter
    parser.add_argument("gguf", type=Path, help="the file")
    parser.add_argument("text", help="what to read")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help="to run, in order")
    parser.add_argument("--alone", action="store_true", help="leave out the budget of 1,024")
    parser.add_argument("--model", default=f"{SMOLLM}-Instruct", help="the transformers model that the file came from")
    parser.add_argument("--dtype", default="bfloat16", help="of the contenders in transformers")
    others = {"nargs": "+", "choices": [*OURS, *STOCK], "default": [], "metavar": "NAME"}
    parser.add_argument("--with", dest="others", **others, help="that also decode, in transformers: %(choices)s")
    parser.add_argument("--positions", nargs="+", type=pieces, default=POSITIONS, help="where tokens are decoded")
    parser.add_argument("--others-until", type=pieces, default=32768, help="the last, for the peer and transformers")
    parser.add_argument("--rounds", type=count, default=12, help="of decoding")
    parser.add_argument("--read", type=pieces, default=READ, help="tokens of the long prompt")
    parser.add_argument("--readings", type=count, default=3, help="of that prompt")
    parser.add_argument("--kl-texts", nargs="+", help="if None, the text")
    parser.add_argument("--kl-length", type=pieces, default=KL_LENGTH, help="tokens of each")
    parser.add_argument("--starts", type=count, default=3, help="of each command")
    parser.add_argument("--threads", type=count, default=torch.get_num_threads(), help="of every contender")
    args = parser.parse_args(arguments)
    args.positions = sorted(set(args.positions))
    if args.device != "cpu":
        parser.error("it measures only on the processor")
    if not args.gguf.is_file():
        parser.error(f"there is no file {args.gguf}")
    if args.others_until < args.positions[0]:
        parser.error("--others-until is before the first position")
    return args


def measure(args, folder, failures):
    """Yields each part as it ends, with its figures."""
    runtime = load_runtime(str(args.gguf))
    memories = dict(zip(GGUF, [args.memory] + ["adaptive:budget=1024"] * (not args.alone), strict=False))
    for spec in memories.values():  # compiling and calibrating would stay in a contender's peak
        runtime.step([(runtime.new_cache(spec), [0] * 2 * PIECE)])

    def ids_of(text, tokens):
        return read_tokens(runtime.vocabulary, text, args.skip, tokens).tolist()

    decoded = args.positions[-1] + (args.rounds + 1) * BURST
    needed = {"prefill": args.read, "peak": decoded, "decode": decoded}
    ids = ids_of(args.text, max(3 * PIECE, *(needed.get(part, 0) for part in args.parts)))
    texts = {Path(text).name: ids_of(text, args.kl_length) for text in args.kl_texts or [args.text]}
    setup = Setup(args.model, args.dtype, "cpu", args.memory, args.threads, args.positions, ids, folder, [args.gguf])
    names = [*memories, PEER, *(name for name in (*OURS, *STOCK) if name in args.others and "decode" in args.parts)]
    with closing(GgufSchedule(names, setup, memories, args.others_until)) as schedule:
        if needed.keys() & args.parts:
            schedule.warm_up()
        parts = {
            "prefill": lambda: schedule.prefill(args.read, args.readings),
            "peak": schedule.peak,
            "decode": lambda: schedule.decode(args.rounds),
            "kl": lambda: gguf_kl.measure(runtime, memories, setup, texts),
            "start": lambda: gguf_start.measure(memories, setup, args.starts),
        }
        for part in dict.fromkeys(args.parts):
            schedule.announce(f"Measuring {part}")
            figures = parts[part]()
            if GGUF[0] not in schedule.names:  # the figures of its last run stay
                break
            yield part, figures
        schedule.announce("Done")
        failures |= schedule.results["failures"]


def judge(parts, failures):
    """Print a verdict on every target whose figures were measured. A contender that failed is a miss."""
    print("\nTargets")
    judged = [(label, own[GGUF[0]], target) for label, own, target in measures(parts) if target and GGUF[0] in own]
    met = [verdict(label, figure, **target) for label, figure, target in judged]
    for name, reason in failures.items():
        print(f"  {name} FAILED: {reason}")
    return all(met) and not failures


def main(arguments=None):
    args = parse(arguments)
    torch.set_num_threads(args.threads)
    recorder, kept, failures = Recorder("gguf_speed", args, (*PACKAGES, "llama-cpp-python")), {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for part, figures in measure(args, Path(folder), failures):
            kept |= recorder.save(f"{recorder.part('gguf', 'memory')} | {part}", figures, quietly=True)
    print(tables.render("gguf_speed", kept))
    return judge(tables.rows_of(kept), failures)


if __name__ == "__main__":
    sys.exit(not main())
