"""`tieredkv tune`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from tieredkv.cli import options
from tieredkv.cli.console import tell
from tieredkv.cli.inputs import Encoding, read_documents
from tieredkv.cli.loading import chosen_memory, load_model, require_transformers


def tune(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Texts, documents or folders to learn from; - is standard input."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or that of a run to resume.")],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"A name on the Hugging Face hub, or a folder. Not a GGUF model.  [default: {options.DEFAULT_MODEL}]",
        ),
    ] = None,
    revision: options.Revision = None,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC",
            help="Such as tiered, sink:4,252 or a policy's FILE.py.  "
            "[default: a tuned model's, else adaptive:budget=1024]",
        ),
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Updates of the weights.")] = 60,
    loss: Annotated[
        Literal["distill", "next-token"],
        typer.Option(help="Match the untuned model with its full cache, or predict the text."),
    ] = "distill",
    all_weights: Annotated[bool, typer.Option("--all-weights", help="Tune all weights, not a LoRA adapter.")] = False,
    rank: Annotated[int, typer.Option(metavar="N", help="Of the adapter.")] = 16,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="RATE", help="[default: lower, the less that the memory loses]")
    ] = None,
    length: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens in the longest sequences.  [default: about 2048]")
    ] = None,
    chunk: Annotated[int, typer.Option(metavar="N", help="Tokens that a gradient reaches back over.")] = 1024,
    batch: Annotated[int, typer.Option(metavar="N", help="Sequences in a step, for each process.")] = 1,
    seed: Annotated[int, typer.Option(metavar="N", help="Picks the sequences and the adapter's start.")] = 0,
    gradient_checkpointing: Annotated[
        bool, typer.Option("--gradient-checkpointing", help="Take less memory and more time.")
    ] = False,
    encoding: Encoding = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Adapt a model to a memory, on your own text.

    The folder can then be given as --model, which brings its memory along. To use several GPUs or machines:

    \b
      accelerate launch -m tieredkv tune book.txt --out tuned
    """
    require_transformers(model)
    texts = read_documents(files, encoding)
    memory = None if memory is None else chosen_memory(memory, model)

    from tieredkv import train
    from tieredkv.train import folder
    from tieredkv.train.settings import Settings
    from tieredkv.train.tuning import PLOT

    settings = Settings(steps, loss, all_weights, rank, learning_rate, length, chunk, batch, seed)
    if os.environ.get("RANK", "0") == "0":
        folder.check(out)
        if (out / folder.CHECKPOINT).exists():
            tell(f"found a checkpoint in {out}")
    memory = memory or chosen_memory(None, model, revision)  # it may download, so the folder is checked first
    loaded = load_model(
        model, device or _own_device(), dtype or ("float32" if all_weights else None), revision=revision
    )
    result = train.tune(*loaded, texts, out, memory, gradient_checkpointing=gradient_checkpointing, **vars(settings))
    if result.is_main_process:
        print(result)
        measure = "kl" if settings.distils else "cross_entropy"
        if result.record.after[measure] >= result.record.before[measure]:
            tell("tuning did not help on the held-out text, so the untuned model is the better choice")
        tell(f"saved in {out}, with a plot of the loss in {out / PLOT}")


def _own_device() -> str | None:
    """Under a launcher each process has a device of its own."""
    import torch

    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return "cpu"
    kind = torch.accelerator.current_accelerator(check_available=True)
    return f"{kind.type}:{os.environ['LOCAL_RANK']}" if kind and "LOCAL_RANK" in os.environ else None
