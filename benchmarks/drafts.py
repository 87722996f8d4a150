"""Measures decoding with drafts against decoding without, and deep in a context against llama.cpp's prompt lookup.

    drafts.py 360M.gguf locomo.json

docs/benchmarks.md has the method.
"""

import argparse
import colorsys
import inspect
import os
import sys
from collections import Counter
from pathlib import Path
from statistics import median

import locomo
import numpy as np
import records
import tables
from common import verdict
from contenders import SAMPLE, Llama, Settings, timed
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from tieredkv import native
from tieredkv.archive.archive import Archive
from tieredkv.memory.formats import FLOATS
from tieredkv.memory.step import Step
from tieredkv.runtimes.gguf.library import POOL
from tieredkv.runtimes.loading import load_runtime
from tieredkv.session.model import ChatModel, ChatOptions
from tieredkv.session.retrieval import Question, retrieve
from tieredkv.session.sampling import Sampler
from tieredkv.session.turn import CHUNK, Context, Turn

EDIT, ANSWERS, STORY = "rewriting a function", "answers from passages", "a story"
TARGETS = {EDIT: 2, ANSWERS: 1.3, STORY: 0.97}
PASSES = (1, 2, 4, 8, 16)  # tokens
PEER_PASSES = (1, 4, 11)  # the others are interpolated
PEER_CACHES = (Settings(), Settings("q8_0", "q8_0"), Settings(flash=False))
# The longest n-gram, and the tokens drafted. The first is its default.
PEER_LOOKUPS = ((2, 10), (2, 3), (8, 10), (8, 3))


class Script(Sampler):
    """Draws as usual, and then gives the next token of a reply that is known."""

    def __init__(self, ids):
        super().__init__({}, {})
        self.ids = iter(ids)

    def draw(self, logits, grammar=None):
        super().draw(logits, grammar)
        return next(self.ids)


def tasks(model, args):
    """The prompts of each task, and the archive that the questions are about."""
    conversation, archive = locomo.load(args.questions_file)[0], Archive()
    for date, text in conversation.sessions.items():
        archive.add(text, date, skimmed=True)
    archive.close()
    asked = [each.text for each in conversation.sample({"single-hop": args.questions})]
    shown = [retrieve(Question(text), archive, args.passage_tokens, model.count_tokens).shown or text for text in asked]
    change = "Rewrite this function with its name changed to `to_hls`. Keep the rest of the code as it is."
    messages = {
        EDIT: [f"{change}\n\n```python\n{inspect.getsource(colorsys.rgb_to_hls)}```"],
        ANSWERS: shown,
        STORY: ["Write a long story about a lighthouse keeper who finds a letter."],
    }

    def prompt(message):
        return model.encode(model.render([{"role": "user", "content": message}], ChatOptions()))

    return {name: [*map(prompt, own)] for name, own in messages.items()}, archive


def decode_pair(model, cache, prompt, archive, samplers, most):
    """Decodes with drafts and without, on forks of `cache`. They take turns, so a busy machine slows both alike.

    Returns their totals, and the reply without drafts.
    """
    turns, totals = {}, Counter()
    for name, sampler in zip(("plain", "drafts"), samplers, strict=True):
        reply = model.continuation(sampler, most)
        drafter = model.drafter(reply, prompt, archive) if name == "drafts" else None
        turns[name] = Turn(Context(model.runtime, cache.fork(), prompt[-1:]), reply, drafter=drafter)
    while unfinished := [name for name, turn in turns.items() if not turn.reply.finish_reason]:
        name = min(unfinished, key=lambda name: len(turns[name].reply.ids) // 16)
        totals.update({f"{name} seconds": timed(turns[name].decode), f"{name} passes": 1})
    totals.update({f"{name} tokens": len(turn.reply.ids) for name, turn in turns.items()})
    return totals, turns["plain"].reply.ids.tolist()


def after_the_prompt(model, prompt, archive, args):
    context = Context(model.runtime, model.runtime.new_cache(args.memory), prompt)
    context.prefill()
    samplers = [Sampler({}, {"eos_token_id": model.template.stops}) for _ in range(2)]
    return decode_pair(model, context.cache, prompt, archive, samplers, args.tokens)


def filled(runtime, args):
    """A cache that has read random keys and values, which take no pass over the weights."""
    cache, threads = runtime.new_cache(args.memory), native.Threads(args.threads, POOL)
    row, generator = cache.memory.only_row(), np.random.default_rng(0)
    while left := args.position - cache.tokens_seen:
        step = Step([row], [[0] * min(left, CHUNK, row.tokens_to_repack)])
        for spans, shape in zip(step.spans_for_core(threads), cache.memory.shapes, strict=True):
            numbers = generator.random((4, step.tokens, shape.heads * shape.group, shape.width), np.float32) - 0.5
            tensors = [(each.ctypes.data, FLOATS[each.dtype], *each.strides[:2]) for each in numbers]
            native.attend(spans.tolist(), tensors, 1.0, 0.0, 0, threads)
        step.finish()
    return cache


def pass_milliseconds(runtime, cache):
    row, seconds = cache.memory.only_row(), {tokens: [] for tokens in PASSES}
    for tokens in PASSES * 3:
        row.set_mark(tokens)
        seconds[tokens].append(timed(runtime.predict, [(cache, [0] * tokens)], range(tokens)))
        row.take_back(tokens)
    return {tokens: 1000 * median(own) for tokens, own in seconds.items()}


def peer_passes(prompt, reply, ngram, drafted):
    """The tokens in each pass that llama-cpp-python's prompt lookup would take to write `reply`."""
    lookup, written = LlamaPromptLookupDecoding(ngram, drafted), 0
    while written < len(reply):
        draft = lookup(np.array(prompt + reply[:written], np.intc))[: len(reply) - written - 1].tolist()
        yield 1 + len(draft)
        written += 1 + next((at for at, token in enumerate(draft) if token != reply[written + at]), len(draft))


def peer_pass_seconds(peer, settings, position):
    """The better of two passes of each length."""
    session, seconds = peer.open(settings, position, position + SAMPLE), {tokens: [] for tokens in PEER_PASSES}
    for tokens in PEER_PASSES * 2:
        seconds[tokens].append(timed(session.predict, [0] * tokens, range(tokens)))
        session.crop(position)
    return [min(own) for own in seconds.values()]


def peer_seconds(costs, exchanges):
    """For these prompts and replies, at the settings that suit them best."""
    lookups = [[size for each in exchanges for size in peer_passes(*each, *lookup)] for lookup in PEER_LOOKUPS]
    return {
        "stock seconds": sum(len(reply) for _, reply in exchanges) * min(own[0] for own in costs),
        "stock lookup seconds": min(np.interp(sizes, PEER_PASSES, own).sum() for sizes in lookups for own in costs),
    }


def measure(args):
    runtime = load_runtime(args.model)
    runtime.stepper.threads = args.threads
    model, figures, exchanges = ChatModel(runtime), {}, {}
    prompts, archive = tasks(model, args)
    for name, own in prompts.items():
        totals, replies = zip(*(after_the_prompt(model, prompt, archive, args) for prompt in own), strict=True)
        figures[name], exchanges[name] = {"short": sum(totals, Counter())}, list(zip(own, replies, strict=True))
        print(f"{name}: {dict(figures[name]['short'])}", flush=True)

    cache = filled(runtime, args)
    for name, own in exchanges.items():
        pairs = (
            decode_pair(model, cache, prompt, archive, [Script(ids), Script(ids)], len(ids)) for prompt, ids in own
        )
        figures[name]["deep"] = sum((totals for totals, _ in pairs), Counter())
    passes = pass_milliseconds(runtime, cache)
    peer = Llama(args, list(range(SAMPLE)))
    costs = [peer_pass_seconds(peer, settings, args.position) for settings in PEER_CACHES]
    for name, own in exchanges.items():
        figures[name]["deep"] = dict(figures[name]["deep"]) | peer_seconds(costs, own)
    return {"tasks": figures, "ms a pass": passes}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file with a chat template")
    parser.add_argument("questions_file", type=Path, help="locomo.json")
    parser.add_argument("--memory", default="adaptive", help="ours")
    parser.add_argument("--questions", type=int, default=8, help="how many are answered")
    parser.add_argument("--passage-tokens", type=int, default=400, help="the most that are shown for one")
    parser.add_argument("--tokens", type=int, default=200, help="the most in one reply")
    parser.add_argument("--position", type=int, default=8192, help="of the comparison with llama.cpp")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of every contender")
    records.add_option(parser)
    args = parser.parse_args(arguments)
    recorder = records.Recorder("drafts", args, ("tieredkv", *Llama.PACKAGES))
    recorder.run["threads"] = args.threads
    figures = measure(args)
    recorder.save(recorder.part("model"), figures, quietly=True)
    print(tables.render("drafts", records.load(args.results, "drafts")))
    met = []
    for name, own in figures["tasks"].items():
        lead = own["deep"]["stock lookup seconds"] / own["deep"]["drafts seconds"]
        met.append(verdict(f"{name}, against no drafts", tables.gain(own["short"]), at_least=TARGETS[name]))
        met.append(verdict(f"{name}, against llama.cpp's lookup", lead, at_least=1))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
