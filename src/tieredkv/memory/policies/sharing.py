"""How `adaptive` shares its bytes between heads."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tieredkv.memory.layout import LayerShape
from tieredkv.memory.policies.head_budgets import LEARNED, MERGES, MERGING, POOLING, RETRIEVES, HeadBudgets, Heads
from tieredkv.memory.policies.scorer import LEVELS, opened

RETRIEVAL_SHARE = 0.4  # of the heads, at most, where there are two sizes
LEAST_SCORE = 0.02  # a head that does not retrieve is only distracted by old tokens that never leak
# In even shares of the bytes:
LOCAL_SHARE = 0.2  # the least that a head gets, and with which it merges
GRADED_SHARE = 0.35  # the same, where every head has its own size
WORTH_SCORING = 0.5  # a head that wants fewer slots goes by attention instead
MOST_HORIZON = 16
HORIZON = 2.4  # times the geometric mean of the trained length and an even share
STEPS = 1 << 14


@dataclass(frozen=True)
class Sharing:
    shapes: tuple[LayerShape, ...]
    tokens: int  # the budget
    even: int  # the slots of each head, if all merged
    prices: dict[tuple[int, str], tuple[int, int]]  # by folded layer and rule: a head's fixed bytes, and a slot's
    can_pool: bool  # the smallest budgets have no room for a pooling head's probes

    @property
    def folded(self) -> list[bool]:
        return [shape.window > self.tokens for shape in self.shapes]

    def uniform(self) -> HeadBudgets:
        return HeadBudgets.of_two_sizes(self.shapes, [()] * len(self.shapes), 0, self.even)

    def for_any_rule(self) -> HeadBudgets:
        """Even shares, in which every head both scores and merges."""

        def at(slots: int) -> HeadBudgets:
            return HeadBudgets(tuple(((MERGING[RETRIEVES], slots),) * shape.heads for shape in self.shapes))

        return at(self._most(at))

    def two_sizes(self, heads: Heads) -> HeadBudgets:
        if not any(heads):
            return self.uniform()
        slots = self._most(lambda slots: HeadBudgets.of_two_sizes(self.shapes, heads, slots, self._local))
        # Where few heads retrieve they would get slots that recall nothing, and starve the rest.
        slots = min(slots, max(self._trained, round(self.even / RETRIEVAL_SHARE)))
        return self._filled(HeadBudgets.of_two_sizes(self.shapes, heads, slots, 1))

    def by_scores(self, scores: list[list[float]]) -> HeadBudgets:
        """Sizes in proportion to the heads' retrieval scores."""
        flat = np.array([score for layer in scores for score in layer])
        flat = np.where(flat > LEAST_SCORE, flat, 0)
        return self._graded(RETRIEVES, lambda level: np.minimum(1, flat * level / (1 - level)))

    def by_scorer(self, data: bytes) -> HeadBudgets:
        """Each head has room for its tokens that score above one level, which is the same for all heads."""
        firsts = np.cumsum([0, *(shape.heads for shape in self.shapes)])
        scorer = opened(data, int(firsts[-1]), self.shapes[0].width)
        table = scorer.shares.clip(0, 1)

        def shares(level: float) -> np.ndarray:
            column, part = divmod((1 - level) * (LEVELS - 1), 1)
            return (1 - part) * table[:, int(column)] + part * table[:, int(column) + 1]

        budgets = self._graded(LEARNED, shares)
        learned = [int(firsts[layer]) + head for layer, head in budgets.learned]
        return replace(budgets, scorer=scorer.of(learned).serialised()) if learned else budgets

    def shrunk(self, budgets: HeadBudgets) -> HeadBudgets:
        """The same rules, with sizes in the same proportions."""
        unpinned = budgets.unpinned or tuple(slots for layer in budgets.layers for _, slots in layer)

        def scaled(step: int) -> HeadBudgets:
            sizes = (max(1, slots * step // STEPS) for slots in unpinned)
            layers = ([(rule, next(sizes)) for rule, _ in layer] for layer in budgets.layers)
            return replace(budgets, layers=tuple(map(tuple, layers)), unpinned=unpinned)

        return self._filled(scaled(self._most(scaled, STEPS)))

    @property
    def _local(self) -> int:
        return max(1, round(LOCAL_SHARE * self.even))

    @property
    def _trained(self) -> int:
        return max(shape.trained_length for shape, folds in zip(self.shapes, self.folded, strict=True) if folds)

    def _graded(self, rule: str, shares: Callable[[float], np.ndarray]) -> HeadBudgets:
        """`shares` gives the share of a text that each head would keep, and rises with a level between 0 and 1."""
        # The length of that text: a small budget cannot serve all of the trained length, and a large one goes past it.
        horizon = max(HORIZON * (self._trained * self.even) ** 0.5, self.even / RETRIEVAL_SHARE)
        horizon = min(horizon, MOST_HORIZON * self.even)
        local, folded = (MERGES, max(1, round(GRADED_SHARE * self.even))), self.folded

        def head(size: int) -> tuple[str, int]:
            if size <= WORTH_SCORING * self.even:
                return local
            return POOLING[rule] if self.can_pool else rule, size

        def at(step: int) -> HeadBudgets:
            wanted = iter((horizon * shares(step / STEPS)).astype(int).tolist())
            layers = zip(self.shapes, folded, strict=True)
            return HeadBudgets(
                tuple(tuple(head(next(wanted) * folds) for _ in range(each.heads)) for each, folds in layers)
            )

        return self._filled(at(self._most(at, STEPS - 1)))

    def _filled(self, budgets: HeadBudgets) -> HeadBudgets:
        """The heads that merge share what is left."""

        def with_local(local: int) -> HeadBudgets:
            layers = ([(rule, local if rule == MERGES else slots) for rule, slots in each] for each in budgets.layers)
            return replace(budgets, layers=tuple(map(tuple, layers)))

        merges = any(
            rule == MERGES for each, folds in zip(budgets.layers, self.folded, strict=True) for rule, _ in each if folds
        )
        return with_local(self._most(with_local) if merges else self._local)

    def _most(self, budgets_at: Callable[[int], HeadBudgets], limit: int | None = None) -> int:
        """The greatest argument whose budgets fit, and at least 1."""
        folded = [layer for layer, folds in enumerate(self.folded) if folds]
        limit = limit or min(64 * self.tokens, max(self.shapes[layer].window for layer in folded))

        def cost(argument: int) -> int:
            layers = budgets_at(argument).layers
            heads = (
                (self.prices[at, rule], min(slots, self.shapes[at].window))
                for at in folded
                for rule, slots in layers[at]
            )
            return sum(fixed + slots * each for (fixed, each), slots in heads)

        budget = sum(self.tokens * self.shapes[layer].token_bytes for layer in folded)
        return max(1, bisect_right(range(1, limit + 1), budget, key=cost))


def best_heads(scores: list[list[float]], eligible: list[bool]) -> Heads:
    """The heads with the highest `scores` [layer][head] in the `eligible` layers."""
    heads = [(layer, head) for layer, row in enumerate(scores) if eligible[layer] for head in range(len(row))]
    scored = [(layer, head) for layer, head in heads if scores[layer][head] > LEAST_SCORE]
    best = sorted(scored, key=lambda at: -scores[at[0]][at[1]])[: round(RETRIEVAL_SHARE * len(heads))]
    return tuple(tuple(sorted(head for at, head in best if at == layer)) for layer in range(len(scores)))
