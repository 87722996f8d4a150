"""Reading a long prompt, and decoding after it, as ratios to the stock model at its best.

The stock model is a second copy that is never attached. It is tried in several ways, none with torch.compile, and its
fastest counts. The contenders take turns, so a busy machine slows all alike. Folds are timed; compilation is not.
"""

import copy
import sys

from common import SMOLLM, make_parser, print_machine, read_tokens, verdict
from transformers import DynamicCache, StaticCache

from tieredkv.cli.loading import load_model
from tieredkv.evaluate.reader import Reader, Stopwatch
from tieredkv.progress import progress_bar
from tieredkv.stream.stream import CHUNK

BURST = 8  # tokens that one contender decodes before the next has its turn


def read(model, spec, ids, piece):
    """A reader that has read `ids`, and its speed."""
    reader, watch = Reader(model, spec), Stopwatch(model.device)
    with watch.timing(len(ids)):
        for part in ids.split(piece):
            reader.read(part, last_only=True)
    return reader, watch.tokens_per_second


def continuing(source, model, cache):
    """A reader of `model` whose empty stock `cache` is given the keys and values of `source`."""
    for index, layer in enumerate(source.cache.layers):
        cache.update(layer.keys, layer.values, index)
    reader = Reader(model, None)
    reader.cache = cache
    return reader


def decode(readers, ids, bar):
    """The speed of each reader over `ids`, fed singly. The first token is a warm-up."""
    watches = {name: Stopwatch(reader.model.device) for name, reader in readers.items()}
    for reader in readers.values():
        reader.read(ids[:1])
    for burst in bar.track(ids[1:].split(BURST), description="Decoding"):
        for name, reader in readers.items():
            with watches[name].timing(len(burst)):
                for token in burst.split(1):
                    reader.read(token)
    return {name: watch.tokens_per_second for name, watch in watches.items()}


def report(title, speeds, memory, target):
    print(f"\n{title}, tokens a second")
    for name, speed in speeds.items():
        print(f"  {name}: {speed:,.1f}")
    best_stock = max(speed for name, speed in speeds.items() if name != memory)
    return verdict("ratio to the fastest stock", speeds[memory] / best_stock, at_least=target)


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default=SMOLLM, help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="of the weights and the memory")
    parser.add_argument("--length", type=int, default=8192, help="tokens to read")
    parser.add_argument("--decode", type=int, default=128, help="tokens to decode after them")
    parser.add_argument("--rounds", type=int, default=2, help="times to read; each contender's fastest counts")
    parser.add_argument("--read-target", type=float, default=1.4, help="the least ratio")
    parser.add_argument("--decode-target", type=float, default=3.0, help="the least ratio")
    args = parser.parse_args(arguments)
    print_machine(args.device)

    model, tokenizer = load_model(args.model, args.device, args.dtype)
    stock, eager = copy.deepcopy(model), copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    ids = read_tokens(tokenizer, args.text, args.skip, args.length + 1 + args.decode)
    prompt, rest = ids[: args.length], ids[args.length :]
    ways = {
        "stock, in one call": (stock, None, args.length),
        f"stock, in pieces of {CHUNK}": (stock, None, CHUNK),
        args.memory: (model, args.memory, CHUNK),
    }

    readers, reading = {}, dict.fromkeys(ways, 0.0)
    with progress_bar() as bar:
        for each, spec, piece in ways.values():
            read(each, spec, prompt[:CHUNK], piece)
        for name in bar.track([*ways] * args.rounds, description="Reading"):
            each, spec, piece = ways[name]
            readers[spec], speed = read(each, spec, prompt, piece)
            reading[name] = max(reading[name], speed)
        filled = readers[None]
        decoders = {
            "stock, dynamic cache": filled,
            "stock, static cache": continuing(filled, stock, StaticCache(stock.config, max_cache_len=len(ids))),
            "stock, eager attention": continuing(filled, eager, DynamicCache(config=eager.config)),
            args.memory: readers[args.memory],
        }
        decoding = decode(decoders, rest, bar)

    print(f"\n{args.model}, {args.dtype}")
    met = [
        report(f"Reading {args.length:,} tokens", reading, args.memory, args.read_target),
        report(f"Decoding {args.decode} tokens at position {args.length:,}", decoding, args.memory, args.decode_target),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
