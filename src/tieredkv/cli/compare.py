"""`tieredkv compare`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tieredkv.cli import options
from tieredkv.cli.console import printable, tell
from tieredkv.cli.inputs import Encoding, Opening, read_text
from tieredkv.cli.loading import load_runtime, tuned_memory
from tieredkv.cli.plots import check_plot, save_plot
from tieredkv.cli.policies import short_spec
from tieredkv.documents import name_of
from tieredkv.errors import InputError
from tieredkv.progress import progress_bar

if TYPE_CHECKING:
    from tieredkv.evaluate.extras import Extra

DEFAULT_MEMORIES = ["adaptive:budget=256", "evict:budget=256", "sink:4,252"]
DEFAULT_LENGTH = 2048

File = Annotated[str, typer.Argument(metavar="FILE", help="A text, a document, a folder, or - for standard input.")]
Memories = Annotated[
    list[str] | None,
    typer.Option(
        "--memory",
        metavar="SPEC",
        help=f"A memory; repeat for more.  [default: a tuned model's, else {' '.join(DEFAULT_MEMORIES)}]",
    ),
]
Length = Annotated[
    int | None,
    typer.Option(
        "--length",
        metavar="N",
        help=f"Read the first N tokens.  [default: {DEFAULT_LENGTH}, twice what budget=auto keeps exact, or all with "
        "--questions; at most the trained length]",
    ),
]
NoFull = Annotated[
    bool, typer.Option("--no-full", help="Leave out the full cache, which is slow and large on a long text.")
]
Recall = Annotated[
    bool, typer.Option("--recall", help="Also ask for over 100 planted facts, and for quotations from the text.")
]
Questions = Annotated[
    Path | None,
    typer.Option(
        "--questions",
        metavar="JSON",
        help="Also score reference answers to questions about the text, from a list of {question, answer} objects.",
    ),
]
Probe = Annotated[bool, typer.Option("--probe", help="Also the papers' short-range probe, from empty and once full.")]
Health = Annotated[bool, typer.Option("--health", help="Also the papers' stream health, over 2,048 sampled tokens.")]
Validation = Annotated[
    bool, typer.Option("--validation", help="Also the papers' cross-entropy at twice the trained length.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Plot = Annotated[
    Path | None, typer.Option("--plot", metavar="PNG", help="Also draw loss and bytes by position (PNG, SVG or PDF).")
]


def compare(
    file: File,
    memories: Memories = None,
    length: Length = None,
    no_full: NoFull = False,
    recall: Recall = False,
    questions: Questions = None,
    probe: Probe = False,
    health: Health = False,
    validation: Validation = False,
    as_json: AsJson = False,
    plot: Plot = None,
    encoding: Encoding = None,
    model_name: options.Model = None,
    revision: options.Revision = None,
    device: options.Device = None,
    gpu_layers: options.GpuLayers = "auto",
    dtype: options.Dtype = None,
    given_length: options.TrainedLength = None,
) -> None:
    """Measure memories beside the full cache, on your text.

    For each memory: cross-entropy, KL from the full cache and top-1 agreement over the second half of the tokens
    read, then bytes and speed. Past the model's trained length the full cache is no reference, so KL and agreement
    are left out.
    """
    if plot is not None:
        check_plot(plot)
    opening = Opening(file, encoding)

    from tieredkv.memory.policies.auto import is_auto
    from tieredkv.memory.spec import parse

    recorded = None if memories else tuned_memory(model_name, revision)
    specs = list(
        dict.fromkeys(
            map(short_spec, memories) if memories else [str(parse(recorded))] if recorded else DEFAULT_MEMORIES
        )
    )

    from tieredkv.evaluate import comparison, extras, report, story
    from tieredkv.evaluate.reader import subject_of
    from tieredkv.evaluate.tokens import first_tokens

    if length is not None and length < comparison.SHORTEST:
        raise InputError(f"--length must be at least {comparison.SHORTEST}, not {length}")
    references = story.parse_references(read_text(questions), name_of(questions)) if questions else None
    runtime = load_runtime(
        model_name, device, dtype, given_length, allow_bfloat16=False, revision=revision, gpu_layers=gpu_layers
    )
    subject, tokenizer, trained = subject_of(runtime), runtime.tokenizer, runtime.trained_length
    wanted_length = trained if references else DEFAULT_LENGTH
    for index, spec in enumerate(specs):
        if is_auto(parse(spec)):  # the tables name its number, and by default the half that is scored is past it
            runtime.calibrate_for(cache := runtime.new_cache(spec))
            specs[index], wanted_length = cache.spec, max(wanted_length, 2 * cache.memory.exact_tokens)
    specs, count = list(dict.fromkeys(specs)), length or min(wanted_length, trained)
    ids = first_tokens(tokenizer, opening.text(tokenizer, count), count)
    if length is not None and len(ids) < length:
        tell(f"{name_of(file)} has only {len(ids):,} tokens")
    asked = {extras.Recall: recall, extras.Probe: probe, extras.Health: health, extras.Validation: validation}
    further = [
        extra(runtime, tokenizer, opening.text(tokenizer, _tokens_needed(extra, len(ids), trained)), len(ids))
        for extra, wanted in asked.items()
        if wanted
    ]
    if references:
        further.append(extras.Questions(runtime, opening.text(tokenizer, count), count, references))
    for spec in specs:  # a first use calibrates, with a progress bar of its own
        runtime.new_cache(spec)
    with progress_bar() as bar:
        task = bar.add_task(f"Reading {len(ids):,} tokens", total=len(ids))
        result = comparison.compare(runtime, ids, specs, not no_full, lambda done, _: bar.update(task, completed=done))

    setting = {
        "model": (model_name or options.DEFAULT_MODEL) + (f"@{revision}" if revision else ""),
        "dtype": subject.dtype,
        "device": subject.device,
    }
    summary: dict[str, Any] = setting | report.summarise(result)
    rows = dict(zip([None, *specs], [summary["full"], *summary["memories"]], strict=True))
    for extra in further:
        _add_figures(extra, {spec: row for spec, row in rows.items() if row})
    title = printable("{model}, {dtype} on {device}".format(**setting))
    print(json.dumps(summary, indent=2) if as_json else f"{title}\n{report.render(summary, further)}")
    if plot is not None:
        from tieredkv.evaluate.plot import draw

        save_plot(draw(result, title), plot)


def _tokens_needed(extra: type["Extra"], length: int, trained: int) -> int:
    """The most that a further measure takes from the text."""
    from tieredkv.evaluate import extras, papers, recall

    if extra is extras.Recall:  # apart from the others, since this refuses a short text
        return recall.passages_needed(length) * length
    return {
        extras.Probe: extras.Probe.PASSAGES * max(length, 2 * papers.PROBED),
        extras.Health: papers.PROMPT,
        extras.Validation: extras.Validation.PASSAGES * (2 * trained + 1),
    }[extra]


def _add_figures(extra: "Extra", rows: dict[str | None, dict[str, Any]]) -> None:
    with progress_bar() as bar:
        task = bar.add_task(f"Measuring {extra.key}", total=extra.steps * len(rows))
        for spec, row in rows.items():
            row[extra.key] = extra.measure(spec, lambda: bar.advance(task))
