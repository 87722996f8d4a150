"""Measures start-up, prefill, peak memory and decoding, beside the same runtime with its stock cache (the peer).

    speed.py 135M.gguf book.txt                                        everything
    speed.py 135M.gguf book.txt --measures prefill --tokens 2048       one measure; the others keep their figures

docs/benchmarks.md has the method. Every contender's process imports this file, and its imports would count in their
peak memory, so the heavy ones are inside functions.
"""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import records
from contenders import BLOCK, IkLlama, Llama, Ours, Transformers, peak_mib

MEASURES = ["start", "prefill", "peak", "decode"]
PEER, IK = "stock", "ik_llama.cpp"
STRETCH = 512  # tokens in one turn of prefill: whole batches for every contender
PAUSE = 0.02  # seconds before a turn, in which the last contender's threads stop spinning
PROMPT = "Why is the sky blue?"


class Process(ProcessPoolExecutor):
    """A process that holds one contender. It comes from a fork server, so it inherits no peak memory from this one."""

    contender = None  # set in the child

    def __init__(self, kind=None, *arguments):
        super().__init__(1, multiprocessing.get_context("forkserver"))
        if kind:
            self.submit(self._create, kind, *arguments).result()

    def call(self, method, *arguments):
        time.sleep(PAUSE)
        return self.submit(self._call, method, *arguments).result()

    @staticmethod
    def _create(kind, *arguments):
        Process.contender = kind(*arguments)

    @staticmethod
    def _call(method, *arguments):
        return getattr(Process.contender, method)(*arguments)


def in_new_process(function, *arguments):
    with Process() as process:
        return process.submit(function, *arguments).result()


def tokenize(args, count):
    """Returns the text's first ids. It also does the work of a model's first use, which no contender should count."""
    from common import read_tokens

    runtime = Ours(args, [], args.memories[0]).runtime
    return read_tokens(runtime.vocabulary, args.text, args.skip, count).tolist()


def first_token(command, environment):
    """Runs a command. Returns the seconds until its first byte of output, and its peak memory."""
    environment = os.environ | environment | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has bytecode
    with tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen([sys.executable, *command], env=environment, **pipes) as process:
            first, seconds = process.stdout.read(1), time.perf_counter() - started
            process.stdout.read()
        if process.returncode or not first:
            errors.seek(0)
            raise SystemExit(f"a command gave no token: {errors.read().decode(errors='replace').strip()}")
    return {"seconds": seconds, "MiB": peak_mib(resource.RUSAGE_CHILDREN)}


def measure_start(args, peer_kind):
    ours = ["-m", "tieredkv", "run", "--model", args.model, "--memory", args.memories[0], "--device", "cpu"]
    ours += ["--prompt", PROMPT, "--max-new-tokens", "1", *(["--dtype", args.dtype] if args.dtype else [])]
    stock = ["-c", peer_kind.PROGRAM, args.model, PROMPT, str(args.dtype)]
    in_new_process(first_token, stock, {})  # brings the weights into the page cache
    runs = {"first": [], "warm": [], PEER: []}
    for _ in range(args.starts):
        with tempfile.TemporaryDirectory() as cache:
            for name, command in {"first": ours, "warm": ours, PEER: stock}.items():
                runs[name].append(in_new_process(first_token, command, {"TIEREDKV_CACHE": cache}))
    medians = {name: {key: median(run[key] for run in own) for key in own[0]} for name, own in runs.items()}
    return {"memory": args.memories[0]} | medians


def measure_prefill(args, ours, peers):
    settings = {name: peer.call("prepare_prefill", args.tokens) for name, peer in peers.items()}
    print(f"The peers read with {settings}", flush=True)
    stops = [*range(STRETCH, args.tokens, STRETCH), args.tokens]
    contenders = ours | peers
    seconds = {name: [] for name in contenders}
    for stop in stops:
        for name, contender in contenders.items():
            seconds[name].append(contender.call("read_to", stop))
    return {"stops": stops, "seconds": seconds, "settings": settings}


def measure_peak(args, ours, peer_kind, ids, last):
    figures = {}
    for name, contender in ours.items():
        contender.call("read_to", last)
        peak, nbytes = contender.call("peak")
        with Process(peer_kind, args, ids) as peer:
            stock, context = peer.call("peak", nbytes)
        figures[name] = {"MiB": peak, "stock MiB": stock, "stock tokens": context}
    return {"tokens": last, "memories": figures}


def measure_decode(args, ours, peers):
    settings = {}
    for position in args.peer_positions:
        settings[position] = {name: peer.call("prepare_decode", position) for name, peer in peers.items()}
        print(f"The peers decode at {position:,} with {settings[position]}", flush=True)
    for contender in ours.values():
        contender.call("read_to", args.positions[-1])
        for position in args.positions:
            contender.call("prepare_decode", position)
    contenders = ours | peers
    blocks = {name: {at: [] for at in (args.positions if name in ours else args.peer_positions)} for name in contenders}
    for _ in range(args.rounds):
        for position in sorted({*args.positions, *args.peer_positions}):
            for name, contender in contenders.items():
                if position in blocks[name]:
                    blocks[name][position].append(1000 * contender.call("decode", position) / BLOCK)
    medians = {name: {at: median(times) for at, times in own.items()} for name, own in blocks.items()}
    return {"ms": medians, "blocks": blocks, "settings": settings}


def measure(args, peer_kind):
    """Yields each measure's name and figures. Ours reads the text once, and each measure goes on from the last."""
    if "start" in args.measures:
        yield "start", measure_start(args, peer_kind)
    if set(args.measures) == {"start"}:
        return
    reach = {"prefill": args.tokens, "peak": args.tokens, "decode": args.positions[-1]}
    last = max(reach.get(name, 0) for name in args.measures)
    ids = in_new_process(tokenize, args, last + (args.rounds + 1) * BLOCK + 1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = {}
        for number, spec in enumerate(args.memories):
            states = {at: folder / f"{number}-{at}.tkv" for at in args.positions if "decode" in args.measures}
            ours[spec] = stack.enter_context(Process(Ours, args, ids, spec, states))
        kinds = {PEER: peer_kind, IK: IkLlama} if args.ik else {PEER: peer_kind}
        peers = {name: stack.enter_context(Process(kind, args, ids)) for name, kind in kinds.items()}
        if "prefill" in args.measures:
            yield "prefill", measure_prefill(args, ours, peers)
        if "peak" in args.measures:
            yield "peak", measure_peak(args, ours, peer_kind, ids, last)
        if "decode" in args.measures:
            yield "decode", measure_decode(args, ours, peers)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def option(name, default, about, **more):
        parser.add_argument(name, default=default, help=f"{about} (default: %(default)s)", **more)

    parser.add_argument("model", help="a GGUF file, or the name or folder of a transformers model")
    parser.add_argument("text", help="the file to read")
    option("--measures", MEASURES, "what to measure", nargs="+", choices=MEASURES)
    option("--memories", ["adaptive:budget=auto", "adaptive:budget=256"], "ours; start uses the first", nargs="+")
    option("--tokens", 8192, "the length of the prefill", type=int)
    option("--positions", [256, 4096, 8192, 32768], "where ours decodes", nargs="+", type=int)
    option("--peer-positions", [256, 4096, 8192], "where the peer decodes", nargs="+", type=int)
    option("--rounds", 5, f"blocks of {BLOCK} tokens to decode at each position", type=int)
    option("--starts", 3, "runs of each command", type=int)
    option("--threads", os.cpu_count(), "of every contender", type=int)
    option("--dtype", None, "of a transformers model, which is otherwise float32")
    option("--skip", 30_000, "characters of front matter to pass over", type=int)
    parser.add_argument("--ik", action="store_true", help="also time the prefill and decoding of ik_llama.cpp")
    records.add_option(parser)
    args = parser.parse_args(arguments)
    args.positions, args.peer_positions = sorted(set(args.positions)), sorted(set(args.peer_positions))
    args.memories = list(dict.fromkeys(args.memories))
    for file in [args.text, args.model] if args.model.endswith(".gguf") else [args.text]:
        if not Path(file).is_file():
            parser.error(f"there is no file {file}")
    if min(args.tokens, *args.positions, *args.peer_positions) < 256:
        parser.error("--tokens and every position must be at least 256")
    if min(args.rounds, args.starts, args.threads) < 1:
        parser.error("--rounds, --starts and --threads must be at least 1")
    return args


def main(arguments=None):
    args = parse(arguments)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # for every process from here on
    peer_kind = Llama if args.model.endswith(".gguf") else Transformers
    if peer_kind is Transformers:
        args.dtype = args.dtype or "float32"
    packages = ("tieredkv", *peer_kind.PACKAGES, *(IkLlama.PACKAGES if args.ik else ()))
    recorder, kept = records.Recorder("speed", args, packages), {}
    recorder.run["threads"] = args.threads
    for name, figures in measure(args, peer_kind):
        kept |= recorder.save(f"{recorder.part('model')} | {name}", figures)

    import tables

    print(tables.render("speed", kept))


if __name__ == "__main__":
    main()
