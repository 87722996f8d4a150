"""Rerun the papers' experiments on one model and one text.

    python experiments/findings.py MODEL TEXT RESULTS.json

RESULTS.json is saved after every measurement, and the same command takes up a stopped run where it left off.
report.py turns the results into verdicts, tables and plots.
"""

import argparse
import hashlib
import json
import statistics
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from plan import PLAN, STOCK
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from tieredkv import InputError, TieredKVError
from tieredkv.evaluate import papers
from tieredkv.evaluate.reader import Reader
from tieredkv.runtimes.transformers import trained_length

STREAM_LENGTH = papers.STREAM
PROBE_PASSAGES = 16
PROBE_FILL = 186  # more than any memory of the plan holds, and with the 70 probed a trained length of 256
EXACT_TOKENS = 64


def load_model(name: str) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    if torch.backends.mkldnn.is_available():
        # Most of a run is float32 matrix products, and torch's default routine for them is slow on some processors.
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = partial(_linear, module.weight.detach().to_mkldnn(), module.bias)  # type: ignore[method-assign]
    return model


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    out = torch.nn.functional.linear(x.reshape(-1, x.shape[-1]).to_mkldnn(), weight).to_dense()
    return (out if bias is None else out + bias).view(*x.shape[:-1], -1)


def measure(kind: str, model: PreTrainedModel, ids: torch.Tensor, spec: str | None, setting: dict) -> dict:
    if kind == "probe":
        return asdict(papers.short_range_probe(model, ids, spec, passages=PROBE_PASSAGES, fill=PROBE_FILL))
    if kind == "validation":
        return asdict(papers.validation_loss(model, ids, spec, passages=setting["passages"]))
    if kind == "stream":
        seeds, temperature = range(setting["seeds"]), setting["temperature"]
        return asdict(
            papers.stream_health(model, ids, spec, seeds=seeds, length=STREAM_LENGTH, temperature=temperature)
        )
    got, expected = (Reader(model, each).read(ids[:EXACT_TOKENS]) for each in (spec, None))
    return {"difference": abs(got - expected).max().item(), "largest_logit": abs(expected).max().item()}


def resume(path: Path, setting: dict) -> dict:
    if not path.exists():
        return {"setting": setting} | {kind: {} for kind in PLAN}
    results = json.loads(path.read_text(encoding="utf-8"))
    if changed := [key for key in setting if results.get("setting", {}).get(key) != setting[key]]:
        raise InputError(f"{path} is from a run that differs in {', '.join(changed)}; name a new file")
    return results


def save(path: Path, results: dict) -> None:
    scratch = path.with_name(f"{path.name}.partial")
    scratch.write_text(json.dumps(results), encoding="utf-8")
    scratch.replace(path)


def run(options: argparse.Namespace) -> None:
    text = options.text.read_text(encoding="utf-8")
    model = load_model(options.model)
    ids = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    trained = trained_length(model)
    # Refuse a short text now, and not minutes into the run.
    papers.cut_passages(ids, options.passages, 2 * trained + 1)
    papers.cut_passages(ids, PROBE_PASSAGES, PROBE_FILL + papers.PROBED)
    setting = {
        "model": options.model,
        "weights": hashlib.sha256(next(model.parameters()).detach().numpy().tobytes()).hexdigest(),
        "text": hashlib.sha256(text.encode()).hexdigest(),
        "trained_length": trained,
        "seeds": options.seeds,
        "temperature": options.temperature,
        "passages": options.passages,
    }
    results = resume(options.results, setting)
    results["text_ratio"] = statistics.fmean(papers.distinct_ratios(ids))
    options.results.parent.mkdir(parents=True, exist_ok=True)
    save(options.results, results)

    pending = [(kind, name) for kind, names in PLAN.items() for name in names if name not in results[kind]]
    for number, (kind, name) in enumerate(pending, 1):
        started = time.perf_counter()
        result = measure(kind, model, ids, None if name == STOCK else name, setting)
        seconds = time.perf_counter() - started
        results[kind][name] = result | {"seconds": seconds}
        save(options.results, results)
        print(f"{number}/{len(pending)} {kind} of {name}: {seconds:.0f} s", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, help="UTF-8 text that the model was not trained on")
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=16, help="for each memory; the papers ran 3 (default: 16)")
    parser.add_argument("--passages", type=int, default=64, help="of twice the trained length (default: 64)")
    parser.add_argument("--temperature", type=float, default=1.0, help="of the streams (default: 1)")
    options = parser.parse_args(arguments)
    if min(options.seeds, options.passages) < 2:
        parser.error("noise cannot be judged from fewer than 2 seeds and 2 passages")
    if not options.temperature > 0:
        parser.error("--temperature must be above 0")
    try:
        run(options)
    except (TieredKVError, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
