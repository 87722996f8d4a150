"""Lets a model's first calibration wait until a row is about to lose something.

In its opening a row holds every token exactly, so its heads' rules and sizes change no result yet. Until then the
memory is provisional: every head keeps the bookkeeping of all the rules, which is that of scoring by novelty and
merging. The calibrated opening takes from it what each head's own rule needs, and lacks only the scorer's term.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tieredkv import interrupts
from tieredkv.memory import spec
from tieredkv.memory.arena import Arena
from tieredkv.memory.cache import Cache
from tieredkv.memory.formats import widened
from tieredkv.memory.layout import LayerShape
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.adaptive import Adaptive
from tieredkv.memory.policies.base import Plan, Plans
from tieredkv.memory.policies.head_budgets import Calibration, HeadBudgets
from tieredkv.memory.policies.scorer import predicted
from tieredkv.memory.policies.window import keeping
from tieredkv.memory.program import program_of
from tieredkv.memory.row import Row, Shard

Fields = dict[str, np.ndarray]  # of one head


def provisional_budgets(policy: Adaptive, shapes: tuple[LayerShape, ...]) -> HeadBudgets | None:
    sharing = policy.sharing(shapes)
    return replace(sharing.for_any_rule(), provisional=spec.in_full(policy)) if sharing else None


def calibrate(cache: Cache, calibration: Calibration) -> None:
    """Makes a provisional cache what it would be, had it been calibrated from the start. A failure changes nothing."""
    old = cache.memory
    assert old.budgets
    budgets = spec.parse(old.budgets.provisional).head_budgets(old.shapes, calibration)
    if budgets and old.budgets.unpinned:
        planner, seen_as = keeping(old.policy, old.shapes, old.kept)
        budgets = planner.shrunk(seen_as, budgets)
    new = Memory(old.policy, old.shapes, budgets, old.kept, old.auto)
    new.rows, new.use_kernels, new.watcher = old.rows, old.use_kernels, old.watcher
    shards = {row: _converted(row, new.plans) for row in old.rows if row.shards}
    with interrupts.put_off():
        cache.memory = new
        for row in new.rows:
            row.plans = new.plans
            if row.mark and row.mark.tape:  # the tape points into the old arena
                row.mark = None
        for row, shard in shards.items():
            row.hold(shard)


def _converted(row: Row, plans: Plans) -> Shard:
    """It is in main memory, like a state that was loaded, and the next step takes it to its devices."""
    length, old = row.history.length, row.shards_with(lambda arena: arena.in_numpy())
    new = Shard.empty(program_of(0, replace(row, plans=plans).plans_after(length)), Arena.empty)
    for layer, shard in old.items():
        sources = _heads(shard, layer)
        for head, (plan, fields) in _heads(new, layer).items():
            old_plan, old_fields = sources[head]
            for name, field in fields.items():  # a bank or a ring fills from its start, whatever its size
                count = min(len(field), len(old_fields[name]))
                field[:count] = old_fields[name][:count]
            if "score" in plan.layout.stats:
                _rescore(fields, old_plan, plan, layer, head, length)
    return new


def _heads(shard: Shard, layer: int) -> dict[int, tuple[Plan, Fields]]:
    return {
        head: (plan, {name: field[rank] for name, field in shard.arena.fields(index).items()})
        for index, plan in shard.program.groups[layer].items()
        for rank, head in enumerate(plan.heads)
    }


def _rescore(fields: Fields, old: Plan, new: Plan, layer: int, head: int, length: int) -> None:
    """The scores in `fields` are each token's novelty, less what has faded from it under the `old` plan."""
    policy: Any = new.policy
    layout, demoted = new.layout, new.layout.demoted(0, length)
    used = slice(len(demoted))
    later_blocks = (demoted.stop - 1 - np.asarray(demoted)) // layout.block
    weight, scorer = policy.score_rule(layer, head, new.shape.width)
    scores = weight * (fields["score"][used] + _fade(old) * later_blocks)
    if scorer:
        scores += predicted(widened(np.hstack([fields["bank_keys"][used], fields["bank_values"][used]])), *scorer)
    fields["score"][used] = scores - _fade(new) * later_blocks


def _fade(plan: Plan) -> float:
    rule: Any = plan.policy.kernel_rule(plan.shape, plan.layout)
    return rule.fade
