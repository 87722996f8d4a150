"""`tieredkv calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from tieredkv.cli import options
from tieredkv.cli.console import printable, tell
from tieredkv.cli.inputs import Encoding, Opening, read_documents
from tieredkv.cli.loading import chosen_memory, load_runtime
from tieredkv.cli.plots import check_plot, save_plot
from tieredkv.errors import InputError


def calibrate(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE]...", help="A text or document to use, or with --fit several; - is standard input."
        ),
    ] = None,
    fit: Annotated[
        bool,
        typer.Option(
            "--fit",
            help="Fit the model's scorer on much more text. It takes minutes.",
        ),
    ] = False,
    plot: Annotated[
        Path | None, typer.Option("--plot", metavar="PNG", help="Also draw the map as a picture (PNG, SVG or PDF).")
    ] = None,
    encoding: Encoding = None,
    model_name: options.Model = None,
    revision: options.Revision = None,
    memory: options.Memory = None,
    device: options.Device = None,
    gpu_layers: options.GpuLayers = "auto",
    dtype: options.Dtype = None,
) -> None:
    """Size the model's heads, keep the result, and show it as a map.

    Without --fit it does ahead of time the short calibration of a model's first use, and finds the retrieval heads for
    heads=retrieval. Either replaces what it kept before, and needs no FILE. Saved states keep their layout.
    """
    if plot is not None:
        check_plot(plot)
    if files and len(files) > 1 and not fit:
        raise InputError(f"without --fit, calibrate takes one file, and was given {len(files)}")
    texts = read_documents(files, encoding) if files and fit else []
    opening = Opening(files[0], encoding) if files and not fit else None

    from tieredkv.memory import spec

    policy = spec.parse(chosen_memory(memory, model_name, revision))

    from tieredkv import calibrations
    from tieredkv.evaluate import head_map
    from tieredkv.fit.corpus import FIRST_TOKENS
    from tieredkv.fit.scorers import fit_scorer
    from tieredkv.memory.memory import Memory
    from tieredkv.session.tokenizer import first_ids

    runtime = load_runtime(model_name, device, dtype, allow_bfloat16=False, revision=revision, gpu_layers=gpu_layers)
    model, tokenizer, scores = runtime.new_cache("exact").architecture, runtime.tokenizer, None
    Memory(policy, model.shapes)  # refuses a bad budget while nothing is replaced
    first_scorer = None
    if fit:
        fit_scorer(runtime, texts)
        tell(f"kept in {calibrations.scorer_path(model.checkpoint)}")
    else:
        scores = runtime.calibrate(
            (lambda count: first_ids(tokenizer, opening.text(tokenizer, count), count)) if opening else None
        )
        tell(f"retrieval scores kept in {calibrations.path_of(model.fingerprint)}")
    if not (calibrator := runtime.calibrator(model)).has_full_scorer():
        texts = [opening.text(tokenizer, FIRST_TOKENS)] if opening else []
        if first_scorer := calibrator.fit_first_scorer(texts):
            tell(f"scorer kept in {first_scorer}")

    runtime.calibrate_for(cache := runtime.new_cache(str(policy)))
    uses_scorer = bool(cache.memory.budgets and cache.memory.budgets.scorer)
    scores = None if uses_scorer else scores
    title = printable(f"{model_name or options.DEFAULT_MODEL}, {model.dtype}")
    print(f"{title}\n{head_map.render(scores, cache)}")
    if first_scorer and uses_scorer and not calibrations.is_made_from_another(model.fingerprint):
        tell(calibrations.HINT)
    if plot is not None:
        from tieredkv.evaluate.head_plot import draw_heads

        figures, label = (scores, "retrieval score") if scores else (head_map.slots(cache), "slots")
        save_plot(draw_heads(figures, head_map.retrieval_heads(cache), title, label), plot)
