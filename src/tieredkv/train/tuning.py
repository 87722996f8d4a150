"""A tuning run, from its texts to its folder."""

import math
import os
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, broadcast_object_list

from tieredkv import calibrations, tuned
from tieredkv.errors import InputError, StateError, UnsupportedError
from tieredkv.memory import spec
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.auto import is_auto
from tieredkv.memory.policies.head_budgets import Calibration
from tieredkv.progress import progress_bar
from tieredkv.runtimes import transformers as hf
from tieredkv.runtimes.sizing import scorer_of
from tieredkv.runtimes.transformers.checkpoints import enable_checkpointing
from tieredkv.runtimes.transformers.families import probed
from tieredkv.runtimes.transformers.mixers import NOT_TRAINED
from tieredkv.train import folder, report
from tieredkv.train.corpus import Corpus, tokenise
from tieredkv.train.learner import Learner
from tieredkv.train.settings import Settings

AUTO_BUDGET = 1024  # what `budget=auto` means in tuning
PLOT = "loss.png"
SAVING_SHARE = 0.02  # of the time, at most, goes into checkpoints


@dataclass(frozen=True)
class Tuned:
    model: Any
    record: tuned.Record
    is_main_process: bool  # the one that wrote the folder

    def __str__(self) -> str:
        return report.table(self.record)


def tune(
    model: Any,
    tokenizer: Any,
    texts: str | Iterable[str],
    out: str | os.PathLike[str],
    memory: str = spec.DEFAULT,
    *,
    gradient_checkpointing: bool = False,
    **options: Any,
) -> Tuned:
    """Adapt `model`, in place, to `memory` on `texts`, and save it in the folder `out`. A killed run is resumed.

    The options are steps, loss ("distill" or "next-token"), all_weights, rank, learning_rate, length, chunk, batch
    and seed. `tieredkv tune --help` explains them.
    """
    if unknown := sorted(options.keys() - {each.name for each in fields(Settings)}):
        raise InputError(f"tune has no option {unknown[0]}; it takes {', '.join(x.name for x in fields(Settings))}")
    settings, out = Settings(**options), Path(out)
    accelerator = _accelerator(model, settings)
    model.eval()
    if accelerator.num_processes > 1 and model.device != accelerator.device:
        model.to(accelerator.device)
    memory = _with_budget(memory)
    empty = hf.attach_with(model, memory, tokenizer)
    ids = tokenise(tokenizer, texts)
    settings = settings.fitted(empty, len(ids))
    corpus = Corpus(tokenizer, ids, settings.length or 0)

    run = asdict(settings) | {"batch": settings.batch * accelerator.num_processes, "text": corpus.digest}
    run |= {"model": empty.architecture.fingerprint, "memory": spec.in_full(empty.memory.policy)}
    checkpoint = folder.resume(out, run) if accelerator.is_main_process else None
    if checkpoint and not checkpoint.before:
        checkpoint.calibration = hf.calibration_of(empty)
    scorer = scorer_of(empty.architecture) if empty.memory.budgets and empty.memory.budgets.scorer else None
    checkpoint, scorer = broadcast_object_list([checkpoint, scorer])  # other machines need not see the same folders
    assert checkpoint is not None
    if checkpoint.calibration:  # the run began with retrieval scores
        scorer = None
    if scorer or checkpoint.calibration:
        policy, shapes = empty.memory.policy, empty.architecture.shapes
        offered = Calibration(lambda: checkpoint.calibration, scorer)
        empty.memory = Memory(policy, shapes, policy.head_budgets(shapes, offered), empty.memory.kept)

    if gradient_checkpointing:
        enable_checkpointing(model)
    learner = Learner(model, empty, settings, accelerator)
    try:
        after = _train(learner, corpus, checkpoint, out)
    except BaseException:
        if not settings.all_weights:  # so that the same call can resume
            learner.model.unload()
            vars(model).pop("peft_config", None)
        raise
    model = accelerator.unwrap_model(learner.model, keep_fp32_wrapper=False)
    record = tuned.Record(run["memory"], checkpoint.calibration, run, checkpoint.before, after, checkpoint.losses)

    def write(draft: Path) -> None:
        model.save_pretrained(draft, **{} if settings.all_weights else {"save_embedding_layers": False})
        tokenizer.save_pretrained(draft)
        if scorer:
            (draft / tuned.SCORER).write_bytes(scorer)
        report.draw(record).savefig(draft / PLOT)
        (draft / tuned.FILE).write_text(record.as_json(), encoding="utf-8")

    if accelerator.is_main_process:
        folder.publish(out, write)
    accelerator.wait_for_everyone()
    tuned_model = hf.attach(model, "exact").architecture
    if scorer or record.calibration:
        calibrations.inherit(tuned_model.fingerprint, calibrations.Inheritance(scorer, record.calibration))
    return Tuned(model, record, accelerator.is_main_process)


def _with_budget(memory: str) -> str:
    """A sequence must overfill the memory within the trained length, which the usual `auto` often fills by itself."""
    policy = spec.parse(memory)
    return str(replace(policy, budget=AUTO_BUDGET)) if is_auto(policy) else memory


def _accelerator(model: Any, settings: Settings) -> Accelerator:
    """Also refuses what cannot be tuned."""
    is_adapter = hasattr(model, "peft_config")
    if is_adapter or (not settings.all_weights and Path(model.name_or_path, tuned.ADAPTER_CONFIG).is_file()):
        raise UnsupportedError("this model is an adapter: tune its base model, or merge it and save that first")
    if settings.all_weights and model.dtype not in (torch.float32, torch.float64):
        raise UnsupportedError(f"tuning all weights needs float32: small steps would be lost in {model.dtype}")
    if settings.all_weights and getattr(model, "is_quantized", False):
        raise UnsupportedError("quantised weights cannot be tuned: tune an adapter instead")
    if len({each.device for each in model.parameters()}) > 1:
        raise UnsupportedError("tune needs the whole model on one device: name one, and not auto")
    if probed(model).mixers:
        raise UnsupportedError(NOT_TRAINED)
    accelerator = Accelerator(cpu=model.device.type == "cpu", device_placement=False)
    kind = accelerator.distributed_type
    if kind != DistributedType.NO and not kind.value.startswith("MULTI_"):
        raise UnsupportedError(f"tune spreads its batch over processes, and does not run under {kind.value}")
    if accelerator.mixed_precision not in ("no", "bf16"):
        raise UnsupportedError(f"tune supports bf16 mixed precision, and not {accelerator.mixed_precision}")
    return accelerator


def _train(learner: Learner, corpus: Corpus, checkpoint: folder.Checkpoint, out: Path) -> dict[str, float]:
    """Takes `checkpoint` to the last step, and returns the held-out figures."""
    settings, accelerator = learner.settings, learner.accelerator
    held_out, next_save = corpus.held_out.to(learner.model.device), 0.0

    def save() -> float:
        started = time.monotonic()
        if accelerator.is_main_process:
            checkpoint.tensors = learner.export()
            folder.save(out, checkpoint)
        return started + (time.monotonic() - started) / SAVING_SHARE

    def evaluate() -> dict[str, float]:
        bar.update(task, description="Scoring the held-out text")
        figures = learner.objective.evaluate(held_out)
        if not all(map(math.isfinite, figures.values())):
            raise StateError("the loss on the held-out text is not finite, so no result was written: try float32")
        return figures

    with progress_bar(accelerator.is_main_process) as bar:
        task = bar.add_task("", total=settings.steps, completed=len(checkpoint.losses))
        if checkpoint.before:
            learner.restore(checkpoint.tensors)
        else:
            checkpoint.before = evaluate()
        for step in range(len(checkpoint.losses), settings.steps):
            if time.monotonic() >= next_save:
                next_save = save()
            last = f", loss {checkpoint.losses[-1]:.4f}" if step else ""
            bar.update(task, description=f"Step {step + 1} of {settings.steps}{last}", completed=step)
            rows = corpus.batch(settings.seed, step, checkpoint.run["batch"]).split(settings.batch)
            length = settings.length_at(step, learner.objective.empty)
            mine = rows[accelerator.process_index][:, : length + 1].to(held_out.device)
            checkpoint.losses.append(learner.step(step, mine, learner.peak_rate(checkpoint.before)))
        save()
        return evaluate()
