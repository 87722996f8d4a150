"""kvpress and transformers' quantised cache, on what `per_byte.py --task` or `whole_story.py --task` saved.

It runs in .venv-peers, and each peer gets the benefit of the doubt. It computes in float32, and is counted as if in 16
bits. For KL a press trims the cache to the budget after every piece, so it holds a piece more. For the other measures
it sees the whole text at once, in a cache of any size, before it trims, as AdaKV and KVzip always do. Presses that only
mask keys are counted as if they had freed them. A quantised press keeps as many more tokens as fit the same bytes, with
their scales and zeros. Each row keeps the full cache's figures in this runtime, so that its shares are of those.
"""

import argparse
import json
import logging
from functools import cache
from itertools import accumulate, product
from pathlib import Path

import presses
import records
import torch
import torch.nn.functional as F
from presses import DUO, HQQ, Peer, Trimmed
from transformers import AutoTokenizer, DynamicCache

PACKAGES = ("torch", "transformers", "kvpress", "hqq")
DUO_TEXTS, DUO_TOKENS = 4, 1024


def predictions(model, trimmed, questions):
    """The logits for each answer's tokens, and those tokens."""
    rows = [each["question"] + each["answer"][:-1] for each in questions]
    ends = zip(questions, accumulate(map(len, rows)), strict=True)
    scored = torch.tensor([at for each, end in ends for at in range(end - len(each["answer"]), end)])
    answers = [torch.tensor(each["answer"]) for each in questions]
    return zip(
        presses.read(model, presses.fork(trimmed), rows, scored).split([*map(len, answers)]), answers, strict=True
    )


def answers(model, trimmed, questions):
    """For each token of each answer, whether it is the likeliest."""
    return [(logits.argmax(-1) == answer).tolist() for logits, answer in predictions(model, trimmed, questions)]


def whole_story(args, task, model, peers, duo):
    recorder, peers = records.Recorder("whole_story", args, PACKAGES), [peer for peer in peers if peer.takes_whole_text]
    losses = {each: [] for each in (*peers, None, "no story")}
    for story in task["stories"]:
        trimmed = presses.trim_every_way(model, peers, story["ids"], duo) | {"no story": Trimmed(DynamicCache())}
        presses.extend(model, trimmed["no story"], story["opening"])
        for each, question in product(losses, story["questions"]):
            losses[each] += [F.cross_entropy(*pair).item() for pair in predictions(model, trimmed[each], [question])]
        print(f"{len(losses[None])} answers", flush=True)
    references = {"full cache": losses[None], "no story": losses["no story"]}
    for peer in peers:
        figures = {"MiB": peer.nbytes(model, trimmed[peer].cache) / records.MIB, "losses": losses[peer]}
        recorder.save(f"{task['setting']} | {peer.title}", figures | references | task["digests"])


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

    hits = {peer: ([], []) for peer in [None, *peers] if (not peer or peer.takes_whole_text) and not args.no_recall}
    for passage in task["passages"] if hits else ():
        trimmed = presses.trim_every_way(model, [*filter(None, hits)], passage["ids"], duo)
        for peer, (recalled, quoted) in hits.items():
            recalled += map(all, answers(model, trimmed[peer], passage["facts"]))
            quoted += map(sum, answers(model, trimmed[peer], passage["quotations"]))
        print({peer and peer.title: [*map(sum, each)] for peer, each in hits.items()}, flush=True)
    full = dict(zip(("recalled", "quoted"), map(sum, hits.pop(None, ())), strict=False))
    for peer, (recalled, quoted) in hits.items():
        rows[peer] |= records.recalled(recalled) | records.quoted(quoted) | {"full cache": full}
        save(peer, trimmed[peer].cache)

    def second_half(peer, ids, piece):
        trimmed, logits = presses.stream(model, peer, ids, piece, duo, len(ids) - len(ids) // 2)
        return trimmed, logits.log_softmax(-1, dtype=torch.float32)

    reference = cache(lambda text: second_half(None, task["texts"][text], 256)[1])
    for peer, text in product([peer for peer in peers if peer.streams and not args.no_kl], task["texts"]):
        trimmed, got = second_half(peer, task["texts"][text], args.piece)
        rows[peer]["kl"][text] = F.kl_div(got, reference(text), reduction="batchmean", log_target=True).item()
        save(peer, trimmed.cache)


def duo_texts(task, tokenizer, path):
    if path:
        ids = tokenizer.encode(path.read_text("utf-8"))
        texts = [ids[len(ids) * index // DUO_TEXTS :] for index in range(DUO_TEXTS)]
    else:
        texts = [each["ids"] for each in task.get("stories") or task["passages"]]
    return [tokenizer.decode(ids[:DUO_TOKENS]) for ids in texts[:DUO_TEXTS]]


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("task", type=Path, help="what per_byte.py or whole_story.py saved")
    add("model", help="the transformers model, or the one that the GGUF file was made from")
    records.add_option(parser)
    add("--peers", nargs="+", choices=presses.NAMES, default=presses.NAMES, help="default: all")
    add("--budgets", type=int, nargs="+", default=[256], help="bytes, as tokens of 16 bits (default: 256)")
    add(
        "--press-bits",
        type=int,
        nargs="+",
        choices=[0, 2, 4, 8],
        default=[0, 4],
        help="0 is unquantised (default: 0 4)",
    )
    add("--bits", type=int, nargs="+", default=[2, 4], help="of HQQ, which keeps every token (default: 2 4)")
    add("--piece", type=int, default=presses.PIECE, help="tokens between two trims (default: 32)")
    add("--duo-text", type=Path, help="on which DuoAttention scores the heads (default: the task's own texts)")
    add("--no-kl", action="store_true", help="measure recall and quotation alone")
    add("--no-recall", action="store_true", help="measure KL alone")
    args = parser.parse_args(arguments)
    if args.piece < presses.PIECE:
        parser.error(f"--piece must be at least {presses.PIECE}")
    logging.getLogger("kvpress").setLevel(logging.ERROR)  # it repeats its warnings for every text
    task = json.loads(args.task.read_text())
    peers = [Peer(*each) for each in product(args.peers, args.budgets, args.press_bits) if each[0] != HQQ]
    peers = list(dict.fromkeys(peers + [Peer(HQQ, 0, bits) for bits in args.bits if HQQ in args.peers]))

    model, tokenizer = presses.load(args.model), AutoTokenizer.from_pretrained(args.model)
    duo = presses.duo_scores(model, duo_texts(task, tokenizer, args.duo_text)) if DUO in args.peers else None
    (whole_story if "stories" in task else per_byte)(args, task, model, peers, duo)


if __name__ == "__main__":
    main()
