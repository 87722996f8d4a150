"""From the teacher's lessons to a scorer: a ridge regression, and then a hidden layer on what it leaves."""

import torch
import torch.nn.functional as F
from rich.progress import Progress
from torch import Tensor

from tieredkv.errors import StateError
from tieredkv.fit.teacher import Lesson
from tieredkv.memory.layout import Layout
from tieredkv.memory.policies.budgeted import Tokens
from tieredkv.memory.policies.learned import NOVELTY_WEIGHT
from tieredkv.memory.policies.novelty import Novelty
from tieredkv.memory.policies.scorer import HIGHEST, LEVELS, LOWEST, Scorer

HIDDEN, RIDGE = 16, 300.0
STEPS, BATCH, RATE, DECAY = 600, 256, 0.01, 0.3
HEADS = 32  # that are fitted together, which bounds the memory
_LAYOUT = Layout(pins=0, ring=16, block=16)


@torch.no_grad()
def regress(lessons: list[Lesson], seed: int, bar: Progress) -> Scorer:
    generator, parts = torch.Generator().manual_seed(seed), []
    for first in bar.track(range(0, len(lessons[0].targets), HEADS), description="Fitting the scorer"):
        vectors, targets = (
            torch.cat([each[first : first + HEADS] for each in field], 1).float()
            for field in zip(*lessons, strict=True)
        )
        if not (vectors.isfinite().all() and targets.isfinite().all()):
            raise StateError("the model's attention was not finite, so no scorer can be fitted; try a wider dtype")
        parts.append(_fitted(vectors, targets, generator))
    return Scorer(**{name: torch.cat([getattr(part, name) for part in parts]) for name in vars(parts[0])})


def _fitted(vectors: Tensor, targets: Tensor, generator: torch.Generator) -> Scorer:
    spread, centre = torch.std_mean(vectors, 1, keepdim=True)
    spread = spread + 1e-3 * spread.mean(-1, True) + 1e-12
    inputs, mean, (heads, tokens, width) = (vectors - centre) / spread, targets.mean(1, True), vectors.shape
    linear = torch.linalg.solve(inputs.mT @ inputs + RIDGE * torch.eye(width), inputs.mT @ (targets - mean)[..., None])
    rest = targets - mean - (inputs @ linear)[..., 0]

    weights = torch.randn(heads, width, HIDDEN, generator=generator) / (2 * width) ** 0.5
    biases, gains, offset = torch.zeros(heads, 1, HIDDEN), torch.zeros(heads, HIDDEN, 1), torch.zeros(heads, 1)
    optimiser = torch.optim.AdamW(
        [each.requires_grad_() for each in (weights, biases, gains, offset)], weight_decay=DECAY
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, total_steps=STEPS)
    for batch in torch.randint(tokens, (STEPS, BATCH), generator=generator):
        with torch.enable_grad():
            predicted = (F.gelu(inputs[:, batch] @ weights + biases) @ gains)[..., 0] + offset
            (predicted - rest[:, batch]).square().mean(1).sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()

    # The centre is taken away after the weights are rounded, since a key's constant parts are large.
    folded = (torch.cat([linear, weights], -1) / spread.mT).bfloat16().float()
    shifts = torch.cat([mean + offset, biases[:, 0]], -1) - (centre @ folded)[:, 0]
    scorer = Scorer(folded, shifts, gains[..., 0].detach(), torch.zeros(heads, 0))
    return Scorer(**vars(scorer) | {"shares": _shares(scorer, vectors)})


def _shares(scorer: Scorer, vectors: Tensor) -> Tensor:
    vectors, novelty = vectors[:, : vectors.shape[1] // _LAYOUT.block * _LAYOUT.block], Novelty()
    (keys, values), heads = vectors.chunk(2, -1), torch.arange(len(vectors))
    registers = torch.zeros(len(keys), novelty.register_count(keys.shape[2]))
    tokens = Tokens(keys, values, range(keys.shape[1]), heads, heads, registers, _LAYOUT)
    scores = scorer(vectors) + NOVELTY_WEIGHT * novelty.score_tokens(tokens)
    return torch.stack([(scores > level).float().mean(1) for level in torch.linspace(LOWEST, HIGHEST, LEVELS)], 1)
