"""A small model skims a million tokens, and answers a question about one line of them, with its source.

The text is Python's own library. The line is made up anew at each run, so the model cannot have known it.
"""

import random
import sysconfig
import tempfile
import time
import tokenize
from pathlib import Path

import tieredkv
from tieredkv.cli.console import show
from tieredkv.cli.options import DEFAULT_MODEL
from tieredkv.runtimes.gguf.locating import gguf_name
from tieredkv.sizes import readable

TOKENS = 1_000_000
QUESTIONS = ["Which number opens the {name} vault?", "What does a Fraction's limit_denominator do?"]


def library(tokenizer, tokens):
    """Python's modules by name, as many as make `tokens` tokens, and the count that they come to."""
    files, count = {}, 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            files[path.name] = file.read()
        if (count := count + len(tokenizer.encode_batch_fast([files[path.name]])[0])) >= tokens:
            break
    return files, count


def hide(files, line):
    name = random.choice(list(files))
    lines = files[name].splitlines(keepends=True)
    lines.insert(at := random.randrange(len(lines)), line + "\n")
    files[name] = "".join(lines)
    return f"{name}, line {at + 1}"


def main(model_name=None, tokens=TOKENS):
    print(f"Loading {model_name or DEFAULT_MODEL}. The first run also downloads it.", flush=True)
    model_name = model_name or gguf_name(DEFAULT_MODEL)  # in llama.cpp, even where transformers is installed
    stream = tieredkv.Stream.from_pretrained(model_name, "adaptive", archive="unlimited")
    files, count = library(stream.runtime.vocabulary, tokens)
    name, code = random.choice(["Zanzibar", "Quillon", "Marrowgate", "Tamarind"]), random.randrange(1000, 10_000)
    line = f"# The access code for the {name} vault is {code}."
    print(f"\nHidden in {hide(files, line)}:\n  {line}")

    started = time.perf_counter()
    for source, text in files.items():
        stream.feed(text, source=source, skim=True)
    print(f"Skimmed {len(stream.sources)} files, {count:,} tokens, in {time.perf_counter() - started:.1f} seconds.")

    for question in (each.format(name=name) for each in QUESTIONS):
        print(f"\n> {question}", flush=True)
        show(answer := stream.ask(question, max_new_tokens=60))
        print("Sources:", "; ".join(passage.place for passage in answer.cited or []) or "none")

    with tempfile.TemporaryDirectory() as folder:
        stream.save(path := Path(folder, "demo.tkv"))
        size = path.stat().st_size
    ordinary = count * sum(shape.token_bytes for shape in stream.cache.memory.shapes)
    print(f"\nThe whole state is one file of {readable(size)}: a memory of {readable(stream.cache.nbytes)}, and")
    print(f"{stream.archive.summary}. An ordinary KV cache would take {readable(ordinary)}.")
    print('\nTry your own files:\n  .venv/bin/tieredkv run FOLDER --skim --prompt "QUESTION"')


if __name__ == "__main__":
    try:
        main()
    except tieredkv.TieredKVError as error:
        raise SystemExit(f"error: {error}") from None
