"""KL and recall for each memory. Saves the figures, and the tokens that peers.py must read, as JSON.

A memory that the file already has is not measured again. per_byte_report.py prints and draws the results.
"""

import json
from dataclasses import asdict
from pathlib import Path

import torch
import torch.nn.functional as F
from common import SMOLLM, make_parser, print_machine, read_tokens
from products import widen_products

from tieredkv.atomic import replace_file
from tieredkv.cli.loading import load_model
from tieredkv.evaluate import recall
from tieredkv.evaluate.reader import Reader
from tieredkv.runtimes.hf import trained_length
from tieredkv.spec import parse
from tieredkv.stream.stream import CHUNK

FULL = "full cache"


def second_half(model, ids, spec):
    """Log-probabilities after each token of the second half."""
    reader, half = Reader(model, spec), len(ids) // 2
    for piece in ids[:half].split(CHUNK):
        reader.read(piece, last_only=True)
    return torch.cat([reader.read(piece).log_softmax(-1, dtype=torch.float32) for piece in ids[half:].split(CHUNK)])


def main(arguments=None):
    parser = make_parser(__doc__)
    parser.add_argument("results", type=Path, help="a JSON file")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default=SMOLLM, help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="of the weights and the memory")
    parser.add_argument("--length", type=int, default=2048, help="tokens")
    parser.add_argument("--beside", nargs="*", default=["sink:4,252"], help="other memories")
    parser.add_argument("--no-kl", action="store_true", help="measure recall alone")
    args = parser.parse_args(arguments)
    print_machine(args.device)

    model, tokenizer = load_model(args.model, args.device, args.dtype)
    widen_products(model)
    each = -(-recall.passages_needed(args.length) // len(args.texts)) * args.length
    texts = {path.name: read_tokens(tokenizer, path, args.skip, each) for path in args.texts}
    passages = recall.make_passages(tokenizer, torch.cat([*texts.values()]), args.length, trained_length(model))
    has_full = args.length <= trained_length(model)
    scored = {name: ids[: args.length] for name, ids in texts.items() if has_full and not args.no_kl}
    task = {"model": args.model, "dtype": args.dtype, "length": args.length}
    task |= {"texts": {name: ids.tolist() for name, ids in scored.items()}, "passages": [*map(asdict, passages)]}
    results = json.loads(args.results.read_text()) if args.results.exists() else {"task": task, "rows": {}}
    if results["task"] != task:
        raise SystemExit(f"{args.results} is from other texts or settings; name a new file")

    references = {name: second_half(model, ids, None) for name, ids in scored.items()}
    for spec in [None] * has_full + [args.memory, *args.beside]:
        name = str(parse(spec)) if spec else FULL
        if name not in results["rows"]:
            kl = {
                text: F.kl_div(second_half(model, ids, spec), references[text], None, None, "batchmean", True).item()
                for text, ids in scored.items()
                if spec
            }
            result = recall.measure(model, passages, spec)
            results["rows"][name] = {"bytes": result.nbytes, "kl": kl, "recalled": result.recalled}
            replace_file(args.results, json.dumps(results).encode())
            print(f"{name}: {result.nbytes:,} bytes, KL {kl}, recalled {sum(result.recalled)}", flush=True)


if __name__ == "__main__":
    main()
