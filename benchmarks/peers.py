"""kvpress and transformers' quantised cache, on what `per_byte.py --task` or `ruler.py --task` saved, in .venv-peers.

Each peer gets the benefit of the doubt. For KL and RULER a press trims the cache to the budget after every piece, so it
holds a piece more. For recall and quotation it sees the whole text at once, in a cache of any size, before it trims, as
AdaKV and KVzip always do. Presses that only mask keys are counted as if they had freed them. A quantised press keeps as
many more tokens as fit the same bytes, with their scales and zeros.
"""

import argparse
import json
import logging
from functools import cache, partial
from itertools import accumulate, product
from pathlib import Path

import presses
import records
import ruler_scores
import torch
import torch.nn.functional as F
from presses import DUO, HQQ, Peer
from products import WideProducts
from transformers import AutoTokenizer

PACKAGES = ("torch", "transformers", "kvpress", "hqq")
DUO_TEXTS, DUO_TOKENS = 4, 1024


def answers(model, trimmed, questions):
    """For each token of each answer, whether it is the likeliest."""
    rows = [each["question"] + each["answer"][:-1] for each in questions]
    ends = zip(questions, accumulate(map(len, rows)), strict=True)
    scored = torch.tensor([at for each, end in ends for at in range(end - len(each["answer"]), end)])
    guesses = iter(presses.read(model, presses.fork(trimmed), rows, scored).argmax(-1).tolist())
    return [[next(guesses) == token for token in each["answer"]] for each in questions]


def per_byte(args, task, model, peers, duo):
    recorder, setting = records.Recorder("per_byte", args, PACKAGES), task["setting"]
    rows = {peer: {"kl": {}} | task["digests"] for peer in peers}

    def save(peer, held):
        """What this run leaves out stays, if it is of the same tokens."""
        part = f"{setting} | {peer.title}"
        kept = records.load(args.results, "per_byte").get(part, {}).get("figures", {})
        kept = kept if task["digests"].items() <= kept.items() else {"kl": {}}
        figures = kept | rows[peer] | {"kl": kept["kl"] | rows[peer]["kl"]}
        recorder.save(part, {"MiB": peer.nbytes(model, held) / records.MIB} | figures)

    hits = {peer: ([], []) for peer in peers if peer.takes_whole_text and not args.no_recall}
    for passage in task["passages"] if hits else ():
        trimmed = presses.trim_every_way(model, list(hits), passage["ids"], duo)
        for peer, (recalled, quoted) in hits.items():
            recalled += map(all, answers(model, trimmed[peer], passage["facts"]))
            quoted += map(sum, answers(model, trimmed[peer], passage["quotations"]))
        print({peer.title: [*map(sum, each)] for peer, each in hits.items()}, flush=True)
    for peer, (recalled, quoted) in hits.items():
        rows[peer] |= records.recalled(recalled) | records.quoted(quoted)
        save(peer, trimmed[peer].cache)

    def second_half(peer, ids, piece):
        trimmed, logits = presses.stream(model, peer, ids, piece, duo, len(ids) - len(ids) // 2)
        return trimmed, logits.log_softmax(-1, dtype=torch.float32)

    reference = cache(lambda text: second_half(None, task["texts"][text], 256)[1])
    for peer, text in product([peer for peer in peers if peer.streams and not args.no_kl], task["texts"]):
        trimmed, got = second_half(peer, task["texts"][text], args.piece or presses.PIECE)
        rows[peer]["kl"][text] = F.kl_div(got, reference(text), reduction="batchmean", log_target=True).item()
        save(peer, trimmed.cache)


def ruler(args, task, model, tokenizer, peers, duo):
    others, latest = [peer for peer in peers if not peer.streams], {}

    def answer(peer, sample):
        if peer.streams:
            trimmed, _ = presses.stream(model, peer, sample["text"], args.piece or 4 * presses.PIECE, duo)
        else:
            if sample["digest"] not in latest:  # they share one pass
                latest.clear()
                latest[sample["digest"]] = presses.trim_every_way(model, others, sample["text"], duo)
            trimmed = latest[sample["digest"]].pop(peer)
        figures = {"MiB": peer.nbytes(model, trimmed.cache) / records.MIB, "streams": peer.streams}
        return ruler_scores.score(partial(presses.extend, model, trimmed), tokenizer, sample), figures

    rows = {peer.title: partial(answer, peer) for peer in peers}
    ruler_scores.run(records.Recorder("ruler", args, PACKAGES), task["setting"], task["ruler"], rows)


def duo_texts(task, tokenizer, path):
    if path:
        ids = tokenizer.encode(path.read_text("utf-8"))
        texts = [ids[len(ids) * index // DUO_TEXTS :] for index in range(DUO_TEXTS)]
    elif "ruler" in task:
        texts = [samples[0]["text"] for samples in task["ruler"].values()]
    else:
        texts = [passage["ids"] for passage in task["passages"]]
    return [tokenizer.decode(ids[:DUO_TOKENS]) for ids in texts[:DUO_TEXTS]]


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("task", type=Path, help="what per_byte.py or ruler.py saved")
    records.add_option(parser)
    add("--peers", nargs="+", choices=presses.NAMES, help="default: all, or for RULER the presses that stream")
    add("--budgets", type=int, nargs="+", help="bytes, as unquantised tokens (default: 256, or for RULER 1024)")
    add(
        "--press-bits",
        type=int,
        nargs="+",
        choices=[0, 2, 4, 8],
        default=[0, 4],
        help="0 is unquantised (default: 0 4)",
    )
    add("--bits", type=int, nargs="+", default=[2, 4], help="of HQQ, which keeps every token (default: 2 4)")
    add("--piece", type=int, help="tokens between two trims (default: 32, or for RULER 128)")
    add("--duo-text", type=Path, help="on which DuoAttention scores the heads (default: the task's own texts)")
    add("--no-kl", action="store_true", help="measure recall and quotation alone")
    add("--no-recall", action="store_true", help="measure KL alone")
    args = parser.parse_args(arguments)
    if args.piece is not None and args.piece < presses.PIECE:
        parser.error(f"--piece must be at least {presses.PIECE}")
    logging.getLogger("kvpress").setLevel(logging.ERROR)  # it repeats its warnings for every text
    task = json.loads(args.task.read_text())
    is_ruler = "ruler" in task
    names = args.peers or ([*presses.STREAMING, DUO] if is_ruler else presses.NAMES)
    budgets = args.budgets or [1024 if is_ruler else 256]
    peers = [Peer(*each) for each in product(names, budgets, args.press_bits) if each[0] != HQQ]
    peers = list(dict.fromkeys(peers + [Peer(HQQ, 0, bits) for bits in args.bits if HQQ in names]))

    model, tokenizer = presses.load(task["model"], task["dtype"]), AutoTokenizer.from_pretrained(task["model"])
    duo = presses.duo_scores(model, duo_texts(task, tokenizer, args.duo_text)) if DUO in names else None
    with WideProducts():
        if is_ruler:
            ruler(args, task, model, tokenizer, peers, duo)
        else:
            per_byte(args, task, model, peers, duo)


if __name__ == "__main__":
    main()
