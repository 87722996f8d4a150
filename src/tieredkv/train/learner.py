"""The weights that learn, and their optimiser."""

import math
import re
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import peft
import torch
from accelerate import Accelerator
from torch import Tensor

from tieredkv.errors import StateError
from tieredkv.runtimes import revisions
from tieredkv.runtimes.transformers import TieredCache
from tieredkv.runtimes.transformers.versions import decoder_of, text_part
from tieredkv.train.objective import Objective, without_adapter
from tieredkv.train.optimiser import DampedAdam
from tieredkv.train.settings import Settings

WARM_UP = 0.1  # of the steps
BETAS = (0.9, 0.98)
EPSILON = 1e-12  # gradients of a small divergence are small, and Adam's usual epsilon would drown them
LORA_RATE, ALL_WEIGHTS_RATE = 1.2e-3, 2e-5
LARGE_KL = 0.2


class Learner:
    def __init__(self, model: Any, empty: TieredCache, settings: Settings, accelerator: Accelerator) -> None:
        self.settings, self.accelerator = settings, accelerator
        teacher: Any
        if settings.all_weights:
            teacher = partial(nullcontext, deepcopy(model)) if settings.distils else None
            self.model = model.requires_grad_(True)
            for name in _towers(model):
                model.get_submodule(name).requires_grad_(False)
        else:
            self.model = _with_adapter(model, settings)
            teacher = partial(without_adapter, self.model) if settings.distils else None
        self.objective = Objective(self.model, empty, settings.chunk, teacher)
        self._weights = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        optimiser = (
            torch.optim.Adam(self._weights.values(), betas=BETAS, eps=EPSILON)
            if settings.all_weights
            else DampedAdam(self._weights, betas=BETAS, eps=EPSILON)
        )
        self._prepared, self._optimiser = accelerator.prepare(self.model, optimiser)

    def peak_rate(self, before: dict[str, float]) -> float:
        """Adam's own noise adds to the KL, so the more faithful the memory, the lower the rate must be."""
        usual = ALL_WEIGHTS_RATE if self.settings.all_weights else LORA_RATE
        return self.settings.learning_rate or usual * min(1, max(0, before.get("kl", 1)) / LARGE_KL)

    def step(self, number: int, sequences: Tensor, peak_rate: float) -> float:
        """Take step `number`, counted from 0, and return the loss over all processes."""
        warm_up = math.ceil(WARM_UP * self.settings.steps)
        share = min((number + 1) / warm_up, (self.settings.steps - number) / (self.settings.steps - warm_up + 1))
        self._optimiser.param_groups[0]["lr"] = peak_rate * share
        loss = self.objective.backward(sequences, self.accelerator, self._prepared)
        loss = self.accelerator.reduce(loss, "mean")
        norm = self.accelerator.clip_grad_norm_(self._weights.values(), 1.0)
        if not (loss + norm).isfinite():
            raise StateError(
                f"the loss or its gradient is not finite at step {number + 1}, so no result was written: "
                "try a lower learning rate or float32, in a new folder"
            )
        self._optimiser.step()
        self._optimiser.zero_grad()
        return loss.item()

    def export(self) -> dict[str, Tensor]:
        state = self._optimiser.state_dict()["state"]
        moments = {f"adam/{index}/{name}": tensor for index, own in state.items() for name, tensor in own.items()}
        return self._weights | moments

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            if key in self._weights:
                self._weights[key].copy_(tensor)
            else:
                _, index, name = key.split("/")
                state.setdefault(int(index), {})[name] = tensor
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})


def _towers(model: Any) -> list[str]:
    """The modules that read images and sound. They get no gradient, which several processes would wait for."""
    decoder, text = decoder_of(model), text_part(model)
    towers = [] if text is decoder else [each for each in decoder.children() if text not in each.modules()]
    return [name for name, module in model.named_modules() if module in towers]


def _with_adapter(model: Any, settings: Settings) -> Any:
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.rank,
        target_modules="all-linear",
        exclude_modules="|".join(rf"{re.escape(name)}(\..*)?" for name in _towers(model)) or None,
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    with torch.random.fork_rng([]):  # peft draws on the CPU
        torch.default_generator.manual_seed(settings.seed)
        return peft.get_peft_model(model, config, revision=revisions.split(model.config.name_or_path)[1]).eval()
