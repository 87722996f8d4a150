"""The differentiable step of the papers' policies, which the reference would take one token at a time.

Choices and masses are constants, so each state that a slot passes through is a fixed mean of tokens. The C++ core
makes the choices and journals them. A chunk is then one masked attention over the tokens and those versions.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tieredkv.memory.layout import FREE, UNLIMITED, Layout
from tieredkv.memory.policies.base import Plan
from tieredkv.memory.row import Shard
from tieredkv.memory.rules import EPOCH
from tieredkv.memory.step import Projections
from tieredkv.torch import cpu, reference
from tieredkv.torch.arena import TensorArena
from tieredkv.torch.kernels import Span
from tieredkv.torch.rotary import rotate_by, whole_age
from tieredkv.torch.slots import take
from tieredkv.torch.tiers import Tiers

CHUNK = 128  # the work for each token grows with it
_START, _FIRST_VERSION, _COUNT, _HOLDERS = range(4)  # then the item that each slot holds, then the versions
_FIELDS = 6


class Journal:
    """The core's record of each change to a bank during one chunk.

    Its items are numbered: the slots as the chunk found them, the exact buffer, its tokens, and then one version of a
    slot for each change. A version is a mean of two earlier items, the slot's last version and another.
    """

    def __init__(self, heads: int, layout: Layout, start: int, tokens: int) -> None:
        self._versions_at = _HOLDERS + layout.bank
        # A token makes one version. A slot that is freed makes at most three: its own and two of its survivor.
        most = tokens + 3 * (tokens + layout.bank)
        self.table = torch.zeros((heads, self._versions_at + most * _FIELDS), dtype=torch.float64, device="cpu")
        self.table[:, _START] = start
        self.table[:, _FIRST_VERSION] = layout.bank + layout.pins + layout.recent + tokens
        self.table[:, _HOLDERS : self._versions_at] = torch.arange(layout.bank, device="cpu")
        self.table[:, self._versions_at :: _FIELDS] = UNLIMITED  # no token sees a version that was never made

    @property
    def holders(self) -> Tensor:
        """[heads, slots]: the item in each slot."""
        return self.table[:, _HOLDERS : self._versions_at].long()

    @property
    def versions(self) -> tuple[Tensor, ...]:
        """Each [heads, versions]: the first position to see it, its two items, the other's share, its bias and age."""
        count = int(self.table[:, _COUNT].max())
        return self.table[:, self._versions_at :].unflatten(1, (-1, _FIELDS))[:, :count].unbind(2)


def step(plan: Plan, tiers: Tiers, found: Shard, span: Span, inputs: Projections, out: Tensor) -> None:
    """As `reference.step`. Of `tiers` only the keys and values are kept up, for their gradients."""
    arena, records = (
        TensorArena(found.arena.table, found.arena.data.to("cpu", copy=True)),
        found.program.records(found.program.layers[0]),
    )
    assert records is not None
    while span.tokens:
        room = min(CHUNK, plan.layout.pins - span.position) if span.position < plan.layout.pins else CHUNK
        chunk, span = span.split(span.position + min(room, span.tokens), plan.layout)
        tokens, journal = (
            slice(chunk.first, span.first),
            Journal(plan.shape.heads, plan.layout, chunk.position, chunk.tokens),
        )
        stats = torch.stack([arena.field(0, "bias"), arena.field(0, "age")], 1).double()
        records["journal"] = [each.data_ptr() for each in journal.table]
        queries, keys, values = (each[tokens].detach().cpu() for each in inputs[:3])
        given = Projections(queries, keys, values, inputs.scale)  # the choices do not depend on attention
        chosen = Span(cpu.prepare(plan.shape, records), arena.data, chunk.position, 0, chunk.tokens)
        cpu.attend([chosen], given, given.queries.new_empty(given.queries.shape), {})

        fresh, _ = reference.rotated(plan, chunk.position, inputs, tokens)
        out[tokens] = (
            _attend(plan, tiers, chunk.position, fresh, journal, stats).flatten(0, 1).transpose(0, 1).to(out.dtype)
        )
        reference.write(tiers, chunk.position, fresh)


def _attend(plan: Plan, tiers: Tiers, position: int, fresh: Projections, journal: Journal, found: Tensor) -> Tensor:
    """Also leaves the bank of `tiers` as the chunk does."""
    keys, values = _items(tiers, fresh, journal)
    holders = journal.holders.to(keys.device)
    tiers.bank = replace(tiers.bank, keys=take(keys, holders), values=take(values, holders))

    with torch.device("cpu"):
        bias, first_age = _bias_and_age(plan, position, fresh.keys.shape[1], journal, found)
    logits = fresh.queries @ keys[:, None].mT if not plan.layout.reindex else _reindexed(plan, fresh, keys, first_age)
    if fresh.softcap:
        logits = fresh.softcap * (logits / fresh.softcap).tanh()
    return reference.softmax(logits + bias[:, None].to(logits.device), fresh.sink_logits) @ values[:, None]


def _items(tiers: Tiers, fresh: Projections, journal: Journal) -> tuple[Tensor, ...]:
    """The keys and values [heads, items, width]. A version depends only on earlier items: a triangular system."""
    keys = torch.cat([tiers.bank.keys, tiers.keys, fresh.keys], 1)
    known = torch.cat([keys, torch.cat([tiers.bank.values, tiers.values, fresh.values], 1)], 2)
    last, other, share = (each[..., None] for each in journal.versions[1:4])
    heads, count, _ = share.shape
    means = torch.zeros((heads, count, known.shape[1] + count), dtype=known.dtype, device="cpu")
    means.scatter_add_(2, last.long(), (1 - share).to(known.dtype)).scatter_add_(2, other.long(), share.to(known.dtype))
    of_known, of_versions = means.to(known.device).split([known.shape[1], count], 2)
    versions = torch.linalg.solve_triangular(-of_versions, of_known @ known, upper=False, unitriangular=True)
    return torch.cat([known, versions], 1).chunk(2, 2)


def _bias_and_age(plan: Plan, position: int, tokens: int, journal: Journal, found: Tensor) -> tuple[Tensor, Tensor]:
    """What each token adds to each item's logit [heads, tokens, items], and the items' ages at the first token."""
    rule: Any
    layout, rule, heads = plan.layout, plan.policy.kernel_rule(plan.shape, plan.layout), plan.shape.heads
    slot, token = torch.arange(layout.pins + layout.recent), torch.arange(tokens)
    back = torch.where(slot < layout.pins, position - slot, 1 + (position - 1 - slot) % layout.recent)
    written = torch.cat([torch.where(slot < position, position - back, UNLIMITED), position + token])
    demoted = torch.where(written < layout.pins, UNLIMITED, written + layout.recent)

    def by_item(of_slots: Tensor | int, of_tokens: Tensor | int, of_versions: Tensor | int) -> Tensor:
        parts = zip((of_slots, of_tokens, of_versions), (layout.bank, len(written), made.shape[1]), strict=True)
        return torch.cat([torch.as_tensor(each).double().expand(heads, count) for each, count in parts], 1)

    made, last, _, _, stored, age = journal.versions
    since, stored = by_item(position, written, made), by_item(found[:, 0], 0, stored)
    until = by_item(UNLIMITED, demoted, UNLIMITED).scatter_reduce(1, last.long(), made, "amin")
    first_age = by_item(found[:, 1], 0, age) + position - since
    until = torch.minimum(until, (position + plan.shape.window - first_age).floor())

    # Times are counted from the first token, so that float32 holds them.
    pooled = by_item(1, 0, 1)
    first_bias = rule.beta * pooled * (stored - rule.leak_rate * (since % EPOCH + position - since))
    rate = rule.beta * rule.leak_rate * pooled
    first_bias = first_bias.masked_fill(stored < FREE / 2, FREE)
    since, until, first_bias, rate = (
        x[:, None].float() for x in (since - position, until - position, first_bias, rate)
    )
    now = token[:, None].float()
    return (first_bias - rate * now).masked_fill_((now < since) | (now >= until), FREE), first_age


def _reindexed(plan: Plan, fresh: Projections, keys: Tensor, first_age: Tensor) -> Tensor:
    """An item's age grows by one with each token, so it stands at a fixed position until its age is clamped."""
    rotary, oldest = plan.shape.rotary, plan.layout.max_age(plan.shape)
    token = torch.arange(fresh.keys.shape[1], device=keys.device)
    age = whole_age(first_age).clamp(-len(token), oldest + 1).float().to(keys.device)
    logits = rotate_by(rotary, fresh.queries, token) @ rotate_by(rotary, keys, -age)[:, None].mT
    clamped = rotate_by(rotary, fresh.queries, token.new_tensor(oldest)) @ keys[:, None].mT
    return torch.where(age[:, None, None] + token[:, None] > oldest, clamped, logits)
