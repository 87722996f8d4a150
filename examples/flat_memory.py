"""A pretrained model reads a text many times its trained length in a memory that does not grow, then writes on.

The ordinary cache and a window of the same size read along. Every figure is measured as it runs.
"""

import textwrap
from pydoc_data.topics import topics

import torch

import tieredkv
from tieredkv.cli.console import printable
from tieredkv.cli.loading import load_model
from tieredkv.evaluate.comparison import compare
from tieredkv.evaluate.report import WIDTH, format_bytes
from tieredkv.evaluate.tokens import first_tokens
from tieredkv.progress import progress_bar
from tieredkv.runtimes.transformers import trained_length

MODEL = "EleutherAI/pythia-70m"
MEMORY, WINDOW = "adaptive:budget=256", "sink:4,252"
TRAINED_LENGTHS = 8
PROMPT = "\n\nIn Python, a class is"


def say(text):
    print(textwrap.fill(text, WIDTH, subsequent_indent="  " if text.startswith("- ") else ""), flush=True)


def manual():
    """Python's reference manual, which ships with Python. Some topics hold others, so each paragraph is taken once."""
    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def read(model, ids):
    """Compare the three, and print a row for each trained length as it is read."""
    stretch = trained_length(model)
    print(f"\n{'':7}" + "".join(f"{title:>23}" for title in ("ordinary cache", "tieredkv", "window")))
    print(f"{'tokens':>7}" + f"{'size':>16}{'loss':>7}" * 3, flush=True)
    bar = progress_bar()
    task = bar.add_task("Reading (the first run also compiles kernels)", total=len(ids))

    def show(done, comparison):
        bar.update(task, completed=done)
        if done % stretch == 0:
            cells = (
                f"{format_bytes(trace.sizes[done]):>16}{trace.loss[done - stretch : done].mean():7.2f}"
                for trace in comparison.traces
            )
            bar.stop()
            print(f"{done:7,}" + "".join(cells), flush=True)
            bar.start()

    with bar:
        return compare(model, ids, [MEMORY, WINDOW], on_progress=show)


def findings(comparison):
    full, memory, window = comparison.traces
    trained = comparison.trained_length

    def speeds(ours, theirs):
        ours, theirs = ours.tokens_per_second, theirs.tokens_per_second
        return f"{ours:,.0f} tokens a second, {ours / theirs:.1f} times the ordinary cache's {theirs:,.0f}"

    kl, window_kl = (trace.kl[trained // 2 : trained].mean() for trace in (memory, window))
    full_loss, loss, window_loss = (trace.loss[trained:].mean() for trace in comparison.traces)
    return [
        f"Size: {memory.sizes[trained]:,} bytes after {trained:,} tokens, and {memory.sizes[comparison.length]:,} "
        f"after {comparison.length:,}. The ordinary cache is {full.nbytes / memory.nbytes:.0f} times that.",
        f"Reading: {speeds(memory.reading, full.reading)}.",
        f"Decoding at the end: {speeds(memory.decoding, full.decoding)}.",
        f"Distance from the ordinary cache (KL, tokens {trained // 2:,} to {trained:,}): "
        f"{kl:.3f}, {kl / window_kl:.2f} times the window's {window_kl:.3f}.",
        f"Loss past the trained length: {loss:.3f}. The window has {window_loss:.3f}, "
        f"and the ordinary cache {full_loss:.3f}.",
    ]


def write(model, tokenizer, cache):
    stream = tieredkv.Stream(model, tokenizer, MEMORY)
    stream.cache = cache
    stream.feed(PROMPT)
    torch.manual_seed(0)
    print(PROMPT.lstrip(), end="", flush=True)
    for piece in stream.generate(60, min_new_tokens=60, do_sample=True, temperature=0.7, repetition_penalty=1.2):
        print(printable(piece), end="", flush=True)
    print("\n")
    say(f"The memory has seen {cache.tokens_seen:,} tokens and holds {cache.nbytes:,} bytes.")


def main(name=MODEL, trained_lengths=TRAINED_LENGTHS):
    model, tokenizer = load_model(name, dtype="float32")
    trained = trained_length(model)
    ids = first_tokens(tokenizer, manual(), trained_lengths * trained)
    say(
        f"{name} was trained on {trained:,} tokens at a time. Here it reads {len(ids):,} tokens of Python's reference "
        f"manual in three ways: with its ordinary cache, with tieredkv ({MEMORY}), and with a window of recent tokens "
        f"({WINDOW}). Loss is cross-entropy in nats; lower is better."
    )
    comparison = read(model, ids)
    print("\nWith tieredkv:")
    for finding in findings(comparison):
        say(f"- {finding}")
    print()
    say(f"Now the model, which has only {model.num_parameters() / 1e6:.0f} million weights, writes from that memory:")
    print()
    write(model, tokenizer, comparison.memories[0].reader.cache)
    print("\nTry your own text:\n  .venv/bin/tieredkv compare FILE\n  .venv/bin/tieredkv run FILE --prompt QUESTION")


if __name__ == "__main__":
    try:
        main()
    except tieredkv.TieredKVError as error:
        raise SystemExit(f"error: {error}") from None
