"""Peak resident memory of `tieredkv run` on a long text, as a ratio to that on a short one."""

import os
import sys
import tempfile
from pathlib import Path

from common import PYTHIA, make_parser, read_tokens, verdict
from records import MIB, Recorder
from transformers import AutoTokenizer

RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def peak_of(*arguments):
    """In bytes, of the command `tieredkv` with these arguments."""
    command = [sys.executable, "-m", "tieredkv", *arguments]
    silence = (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=[silence]), 0)
    if status:
        raise SystemExit(f"tieredkv {arguments[0]} failed with status {os.waitstatus_to_exitcode(status)}")
    return usage.ru_maxrss * RSS_UNIT


def peak_bytes(path, args):
    options = ["--model", args.model, "--memory", args.memory, "--device", args.device, "--dtype", args.dtype]
    return peak_of("run", str(path), "--max-new-tokens", "16", *options)


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default=PYTHIA, help="a name or a folder")
    parser.add_argument("--dtype", default="float32", help="of the weights and the memory")
    parser.add_argument("--short", type=int, default=10_000, help="tokens")
    parser.add_argument("--long", type=int, default=100_000, help="tokens")
    args = parser.parse_args(arguments)
    recorder = Recorder("peak_memory", args)

    # A child's peak starts from its parent's, so this process must stay the smaller: it loads no weights.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = read_tokens(tokenizer, args.text, args.skip, args.long)
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short.txt"), Path(folder, "long.txt")
        short.write_text(tokenizer.decode(ids[: args.short], skip_special_tokens=True), encoding="utf-8")
        long.write_text(tokenizer.decode(ids, skip_special_tokens=True), encoding="utf-8")
        peak_bytes(short, args)  # compiles the kernels, which would raise the short run's peak
        short_peak, long_peak = peak_bytes(short, args), peak_bytes(long, args)

    peaks = {args.short: short_peak / MIB, args.long: long_peak / MIB}
    recorder.save(recorder.part("model", "dtype", "memory"), {"MiB": peaks})
    return verdict("long / short", long_peak / short_peak, at_most=1.05)


if __name__ == "__main__":
    sys.exit(not main())
