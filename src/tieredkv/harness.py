"""lm-evaluation-harness through a memory. Importing this registers the model type `tieredkv`.

The harness finds no outside model types by itself, so `python -m tieredkv.harness` is its command with this one added.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tieredkv.errors import InputError, TieredKVError, UnsupportedError, require_extra

try:
    require_extra("eval", "lm_eval", "accelerate", "torch", "transformers")
except UnsupportedError as error:
    if __name__ == "__main__":
        sys.exit(f"tieredkv: error: {error}")
    raise

# ruff: noqa: E402
import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

from tieredkv import tuned
from tieredkv.memory import spec
from tieredkv.runtimes import transformers as hf
from tieredkv.runtimes.gguf.locating import is_gguf
from tieredkv.runtimes.transformers import adapters
from tieredkv.runtimes.transformers.adapter_folders import WEIGHTS, base_of, tokenizer_of
from tieredkv.runtimes.transformers.attachment import lend_calibration
from tieredkv.runtimes.transformers.families import require_possible
from tieredkv.runtimes.transformers.loading import folder_of
from tieredkv.session.turn import CHUNK

Request = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("tieredkv")
class TieredLM(HFLM):
    """Takes the arguments of the harness's `hf`, and `memory`. No text is cut to fit, unless `max_length` is given."""

    def __init__(self, pretrained: Any, memory: str | None = None, **options: Any) -> None:
        if isinstance(pretrained, str) and is_gguf(pretrained):
            raise UnsupportedError(
                f"{pretrained} is a GGUF model, and the harness needs the transformers model that it was made from"
            )
        revision = str(options["revision"]) if options.get("revision") else None
        if options.get("peft"):
            options["peft"] = _adapter_folder(options["peft"], revision) or options["peft"]
        elif isinstance(pretrained, str) and (adapter := _adapter_folder(pretrained, revision)):
            # A folder has no revisions, so one that is given with it is its base model's.
            given = revision if adapter == pretrained else None
            pretrained, own = base_of(_served_config(adapter))
            options |= {"peft": adapter, "revision": given or own or "main"}
        folder = options.get("peft") or pretrained
        record = tuned.read(folder) if isinstance(folder, str) else None
        # The harness splits its arguments at commas, so there a spec is written with semicolons.
        memory = str(spec.parse(str(memory or (record.memory if record else spec.DEFAULT)).replace(";", ",")))
        self._adapter = options.get("peft")
        if self._adapter:
            _served_config(self._adapter)
        super().__init__(pretrained, **options)
        if record:
            lend_calibration(self.model, folder)
        self._empty = hf.attach(self.model, memory)

    @property
    def max_length(self) -> int:
        return self._max_length or self._empty.architecture.limit

    def _get_config(self, *args: Any, **kwargs: Any) -> None:
        super()._get_config(*args, **kwargs)
        require_possible(self.config)  # refuses a model before its weights are fetched

    def _create_tokenizer(self, pretrained: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super()._create_tokenizer(pretrained, tokenizer, *args, **kwargs)
        if self._adapter and not tokenizer:
            asked = {name: kwargs[name] for name in ["add_bos_token"] if kwargs.get(name) is not None}
            self.tokenizer: Any = tokenizer_of(Path(self._adapter), self.tokenizer, self.config, **asked)

    def _detect_batch_size(self, *args: Any, **kwargs: Any) -> int:
        """The harness would try a batch of `max_length` tokens, which has no bound here."""
        return min(8, self.max_batch_size or 8)

    def _model_generate(self, context: torch.Tensor, max_length: int, stop: list[str], **options: Any) -> torch.Tensor:
        cache = hf.cache_argument(self.model, self._empty.emptied())
        return super()._model_generate(context, max_length, stop, **options, **cache)

    @torch.no_grad()
    def _loglikelihood_tokens(
        self, requests: list[Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        """The harness would pass no cache, and hold every logit. Choices that share a context read it once."""
        results, shared, cache = {}, None, self._empty
        in_order = sorted(enumerate(requests), key=lambda each: each[1][1])
        dtype = self.mixed_precision_dtype
        for index, (texts, context, continuation) in tqdm(
            in_order, "Likelihoods", disable=disable_tqdm or self.rank > 0
        ):
            ids = (context + continuation)[-(self.max_length + 1) :]
            start = max(0, len(ids) - len(continuation) - 1)
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                if ids[:start] != shared:
                    shared, cache = ids[:start], self._empty.emptied()
                    for at in range(0, start, CHUNK):
                        hf.read(self.model, shared[at : at + CHUNK], cache)
                results[index] = self._score(torch.tensor([ids[start:]], device=self.device), cache.fork())
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, results[index])
        return [results[index] for index in range(len(requests))]

    def _score(self, ids: torch.Tensor, cache: hf.TieredCache) -> tuple[float, bool]:
        """The log-probability of all `ids` but the first, and whether each was the likeliest."""
        total, is_greedy = 0.0, True
        for start in range(0, ids.shape[1] - 1, CHUNK):
            piece = ids[:, start : start + CHUNK + 1]
            logits = self.model(piece[:, :-1], **hf.cache_argument(self.model, cache)).logits
            total += logits.log_softmax(-1, dtype=torch.float32).gather(2, piece[:, 1:, None]).sum().item()
            is_greedy = is_greedy and bool((logits.argmax(-1) == piece[:, 1:]).all())
        return total, is_greedy


def _adapter_folder(name: str, revision: str | None) -> str | None:
    """Downloads an adapter on the hub. Any other name is left to the harness, which reads more than we do."""
    if Path(name, tuned.ADAPTER_CONFIG).is_file():
        return name
    with suppress(InputError):
        if (folder := folder_of(name, revision)) and (folder / WEIGHTS).is_file():
            return str(folder)
    return None


def _served_config(adapter: str) -> Any:
    require_extra("tune", "peft")
    from peft import PeftConfig

    adapters.require_served(config := PeftConfig.from_pretrained(adapter))
    return config


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except TieredKVError as error:
        sys.exit(f"tieredkv: error: {error}")
