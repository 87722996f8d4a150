"""Try every causal architecture in transformers on a tiny random model, and write the tables of docs/models.md.

    python scripts/models.py              all of them
    python scripts/models.py llama opt    print the verdicts on these, and write nothing

Each runs in a process of its own, with bounded time and memory. It needs Linux. The exit status is 1 if a model that
`attach` accepts fails the longer check here.
"""

import argparse
import io
import multiprocessing
import re
import resource
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from tiny import VOCABULARY, tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tieredkv
from tieredkv.runtimes.transformers import cache_argument
from tieredkv.runtimes.transformers.families import require_possible

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
START = "<!-- scripts/models.py writes the rest of this page -->"
SECONDS, BYTES = 90, 4 << 30  # for each model
SPEC, TOLERANCE = "adaptive:budget=128,heads=uniform", 2e-3  # of the largest logit
WORKS, REFUSED, UNBUILT, FAILS = "works", "refused", "not built", "fails"
Verdict = tuple[str, str]  # one of those, and the reason or the limit


def verdict_on(model_type: str) -> Verdict:
    try:
        try:
            require_possible(transformers.AutoConfig.for_model(model_type, **_as_decoder(model_type)))
            model = tiny_model(model_type)
        except tieredkv.UnsupportedError:
            raise
        except Exception as error:
            return UNBUILT, _first_line(error)
        cache = tieredkv.attach(model, SPEC)
    except tieredkv.UnsupportedError as error:
        return REFUSED, str(error).partition("is not supported: ")[2] or str(error)
    try:
        check(model, cache)
    except Exception as error:
        return FAILS, _first_line(error)
    return WORKS, cache.architecture.limit_reason.partition(" has ")[2]


def _as_decoder(model_type: str) -> dict[str, bool]:
    """BART's causal model, and its like, is the decoder alone."""
    return {"is_encoder_decoder": False} if transformers.CONFIG_MAPPING[model_type].is_encoder_decoder else {}


@torch.no_grad()
def check(model: Any, cache: tieredkv.TieredCache) -> None:
    """Exact before folding and past the model's window, flat in bytes after it, and the same after save and load."""
    ids = torch.randint(1, VOCABULARY, (1, 480), generator=torch.Generator().manual_seed(0))

    def read(cache: tieredkv.TieredCache, *ends: int) -> torch.Tensor:
        pieces = (ids[:, start:end] for start, end in zip(ends, ends[1:], strict=False))
        return torch.cat([model(piece, **cache_argument(model, cache)).logits for piece in pieces], 1)

    stock = model(ids[:, :70], use_cache=False).logits
    if not (read(cache, 0, 1, 30, 31, 70) - stock).abs().max() <= TOLERANCE * stock.abs().max():
        raise AssertionError("its logits are not the stock model's")
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "forced_eos_token_id": None}
    written = model.generate(ids[:, :40], **options, **cache_argument(model, cache.emptied()))
    if not torch.equal(written[:, 40:], model(written, use_cache=False).logits[:, 39:-1].argmax(-1)):
        raise AssertionError("`generate` does not write what the stock model predicts")
    read(cache, 70, 260)
    early = cache.nbytes
    read(cache, 260, 470)
    if cache.nbytes != early:
        raise AssertionError("its memory grows")
    with tempfile.TemporaryDirectory() as folder:
        cache.save(path := Path(folder, "state"))
        if not torch.equal(read(tieredkv.load(model, path), 470, 480), read(cache, 470, 480)):
            raise AssertionError("a saved state does not go on the same")


def bounded(model_type: str) -> Verdict:
    context = multiprocessing.get_context("fork")  # importing torch again would take longer than the model
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(model_type, theirs))
    process.start()
    theirs.close()
    try:
        with suppress(EOFError):
            return ours.recv() if ours.poll(SECONDS) else (FAILS, f"it takes more than {SECONDS} s")
        return FAILS, "its process ends without a verdict"
    finally:
        process.kill()
        process.join()


def _child(model_type: str, answer: Connection) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + BYTES, mapped + BYTES))
    with redirect_stdout(io.StringIO()):
        answer.send(verdict_on(model_type))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def tables(verdicts: dict[str, Verdict]) -> str:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, (kind, reason) in sorted(verdicts.items()):
        groups[kind][re.sub(r" by \d+%| with \w+Error: .*", "", reason) * (kind != UNBUILT)].append(f"`{name}`")
    count = {kind: sum(map(len, groups[kind].values())) for kind in (WORKS, REFUSED, UNBUILT, FAILS)}

    def table(kind: str, heading: str, prefix: str = "") -> str:
        rows = sorted(groups[kind].items(), key=lambda row: (-len(row[1]), row[0]))
        lines = (f"| {prefix + reason if reason else 'none'} | {', '.join(names)} |" for reason, names in rows)
        return "\n".join([f"| {heading} | `model_type` |", "| --- | --- |", *lines])

    parts = [
        f"Of the {len(verdicts)} causal architectures in transformers {transformers.__version__}, {count[WORKS]} work, "
        f"{count[REFUSED]} are refused, {count[FAILS]} fail and {count[UNBUILT]} were not tried.",
        f"### Work\n\n{table(WORKS, 'limit', 'stops at its trained length: ')}",
        f"### Refused\n\n{table(REFUSED, 'reason')}",
    ]
    if count[FAILS]:
        parts.append(f"### Accepted, and fail the longer check\n\n{table(FAILS, 'fault')}")
    if count[UNBUILT]:
        why = "The script could not build a tiny model of these that runs. `attach` probes them like any other."
        parts.append(f"### Not tried\n\n{why}\n\n{', '.join(groups[UNBUILT][''])}")
    return "\n\n".join(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    chosen = parser.parse_args().model_types
    if unknown := set(chosen) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal architecture {min(unknown)}")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    verdict_on("llama")  # loads the kernels, once for all
    verdicts = {}
    for name in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        verdicts[name] = bounded(name)
        print(name, *verdicts[name], sep="\t", flush=True)
    if not chosen:
        written_by_hand = PAGE.read_text().partition(START)[0]
        PAGE.write_text(f"{written_by_hand}{START}\n\n{tables(verdicts)}\n")
    return any(kind == FAILS for kind, _ in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
