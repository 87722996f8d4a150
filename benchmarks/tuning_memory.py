"""Peak resident memory of `tieredkv tune` with the next-token loss, at ten times the length as a ratio."""

import os
import sys
import tempfile

from common import PYTHIA, make_parser, verdict
from records import MIB, Recorder

RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def peak_of(*arguments):
    """In bytes, of the command `tieredkv` with these arguments."""
    command = [sys.executable, "-m", "tieredkv", *arguments]
    silence = (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=[silence]), 0)
    if status:
        raise SystemExit(f"tieredkv {arguments[0]} failed with status {os.waitstatus_to_exitcode(status)}")
    return usage.ru_maxrss * RSS_UNIT


def peak_bytes(length, args):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--loss", "next-token", "--steps", "2", "--length", str(length), "--out", folder]
        return peak_of("tune", args.text, *options, "--model", args.model, "--memory", args.memory, "--device", "cpu")


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default=PYTHIA, help="a name or a folder")
    parser.add_argument("--length", type=int, default=1024, help="the shorter one, in tokens")
    args = parser.parse_args(arguments)
    recorder = Recorder("tuning_memory", args)

    peak_bytes(args.length, args)  # a model's first use would raise the short run's peak
    peaks = {length: peak_bytes(length, args) / MIB for length in (args.length, 10 * args.length)}
    recorder.save(recorder.part("model", "memory"), {"MiB": peaks})
    return verdict("long / short", peaks[10 * args.length] / peaks[args.length], at_most=1.2)


if __name__ == "__main__":
    sys.exit(not main())
