"""The optimiser of an adapter."""

from typing import Any

import torch
from torch import Tensor


class DampedAdam(torch.optim.Adam):
    """Adam for LoRA's factors, with shorter steps for the features to which the model is most sensitive.

    Adam moves every weight about equally far. But a model can be a thousand times as sensitive to one feature as to
    another, and then the noise in a few weights spoils its predictions at every position. So a feature whose gradient
    is n times the median takes 1/n of Adam's step. A feature is a column of a factor A or a row of a factor B.
    """

    def __init__(self, weights: dict[str, Tensor], **options: Any) -> None:
        super().__init__(weights.values(), **options)
        self._a, self._b = ([each for name, each in weights.items() if kind in name] for kind in ("lora_A", "lora_B"))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        before = {weight: weight.clone() for weight in self._a + self._b}
        super().step()
        for factors, rank_axis in ((self._a, 0), (self._b, 1)):
            moved = [weight for weight in factors if weight.grad is not None]
            sizes = [self.state[weight]["exp_avg_sq"].mean(rank_axis, keepdim=True).sqrt() for weight in moved]
            every = torch.cat([size.flatten() for size in sizes])
            median = every[every > 0].median()  # NaN in the first step, when A has no gradient because B is zero
            for weight, size in zip(moved, sizes, strict=True):
                weight.copy_(before[weight].lerp(weight, torch.where(size > median, median / size, 1)))
