"""Policies that the package does not have, for tests of what can be added without touching a kernel."""

from dataclasses import dataclass, replace

import tieredkv
from tieredkv.memory.policies.base import Plan
from tieredkv.memory.policies.scored import Novelty


@dataclass(frozen=True)
class Longest(tieredkv.BudgetedPolicy):
    """Scores a token by its value's length over the mean so far, and merges what leaves."""

    name = "longest"
    score_life = 4

    def register_count(self, width):
        return 1

    def score_tokens(self, tokens):
        tokens.registers.add_(len(tokens.positions))
        return tokens.values.norm(dim=-1) + tokens.keys[..., 0] + tokens.layers[:, None]


@dataclass(frozen=True)
class Uneven(tieredkv.BudgetedPolicy):
    """Each head has a rule, a capacity and formats of its own."""

    name = "uneven"

    def plan(self, shapes, budgets):
        merging = tieredkv.memory.spec.parse("adaptive")
        kinds = [(Novelty(), 70, "4", "8"), (merging, 9, "", "4"), (Novelty(), 1, "", ""), (merging, 600, "8", "4")]

        def head(shape, index):
            rule, bank, keys, values = kinds[index]
            least, shape = rule.least_layout(shape, 4, 16), replace(shape, heads=1)
            packed = Plan(
                rule, shape, replace(least, bank=bank, key_codec=keys, value_codec=values, reindex=True), (index,)
            )
            return replace(packed, layout=replace(least, bank=40, reindex=True), packed=packed, repack_at=63)

        return tuple(tuple(head(shape, index) for index in range(shape.heads)) for shape in shapes)


def register_policies():
    for policy in (Longest, Uneven):
        tieredkv.register_policy(policy)
