"""The options that several subcommands take."""

from pathlib import Path
from typing import Annotated, Literal

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="NAME",
        help="A model or an adapter on the Hugging Face hub, a folder, or a GGUF model: FILE.gguf, OWNER/REPO:Q4_K_M "
        f"or a name in Ollama.  [default: {DEFAULT_MODEL}]",
    ),
]
Revision = Annotated[
    str | None,
    typer.Option(
        "--revision",
        metavar="NAME",
        help="A branch, tag or commit of a model on the hub.  [default: a state's own, else main]",
    ),
]
Memory = Annotated[
    str | None,
    typer.Option(
        "--memory",
        metavar="SPEC",
        help="Such as adaptive:budget=64MiB, sink:4,252 or a policy's FILE.py.  "
        "[default: a tuned model's, else adaptive:budget=auto]",
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="cpu, cuda:1, mps... or auto, to spread the model over devices. A GGUF model takes --gpu-layers.  "
        "[default: cuda if there is one, else cpu]",
    ),
]
GpuLayers = Annotated[
    str,
    typer.Option(
        "--gpu-layers",
        metavar="N|auto",
        help="How many layers of a GGUF model have their weights on the GPU; auto is as many as fit. "
        "The memory stays on the CPU.",
    ),
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    typer.Option(
        "--dtype",
        help="The type of the weights and the memory; for a GGUF model, of the memory alone.  [default: float16 for "
        "a GGUF model; else float32 on a CPU, though run, chat and serve take bfloat16 where that is faster; else "
        "the model's]",
    ),
]
TrainedLength = Annotated[
    int | None,
    typer.Option(
        "--trained-length", metavar="N", help="How far back the model can attend.  [default: what its config says]"
    ),
]
Compile = Annotated[
    bool,
    typer.Option(
        "--compile",
        help="Generate with a compiled step, for a small model. The first compilation takes minutes. "
        "A GGUF model needs none.",
    ),
]
Draft = Annotated[
    bool,
    typer.Option("--draft/--no-draft", help="Check several tokens in one pass where the answer quotes earlier text."),
]
Archive = Annotated[
    str | None,
    typer.Option(
        "--archive",
        metavar="SIZE|unlimited|off",
        help="Keep the text too, and show the model the passages that match a question. Past a SIZE, the oldest text "
        "is dropped.  [default: a state's own, else unlimited]",
    ),
]
PassageTokens = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="The most tokens of passages to show the model for a question.  [default: 1300, less in a small memory]",
    ),
]
Quotes = Annotated[bool, typer.Option("--quotes", help="Also print the lines that support an answer.")]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        "--exclude",
        metavar="PATTERN",
        help="Leave these files of a folder out, besides those that git ignores. Written as in .gitignore; repeatable.",
    ),
]
State = Annotated[Path | None, typer.Option(metavar="FILE", help="Resume from this file if it exists, and save to it.")]
Source = Annotated[
    Path | None, typer.Option("--from", metavar="FILE", help="Resume from this file and leave it alone.")
]
Temperature = Annotated[
    float | None,
    typer.Option(
        metavar="T",
        help="Sample at this temperature; 0 is greedy.  [default: the model's, else 0.8; in run 0, unless it thinks]",
    ),
]
TopP = Annotated[float | None, typer.Option(metavar="P", help="Sample from the likeliest tokens that add up to P.")]
Think = Annotated[
    bool | None,
    typer.Option("--think/--no-think", help="For a model that can think first.  [default: as its template has it]"),
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Make sampling repeatable.")]
