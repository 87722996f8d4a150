"""The differentiable step of the papers' policies, which the reference would take one token at a time.

Choices and masses are constants, so each state that a slot passes through is a fixed mean of tokens. The CPU kernel
makes the choices and journals them. The span is then one masked read over the tokens and those versions, on any device.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tieredkv.engine import reference
from tieredkv.kernels.cpu.journal import Journal
from tieredkv.kernels.cpu.launch import launch
from tieredkv.kernels.rules import EPOCH
from tieredkv.policies.base import Plan
from tieredkv.state.call import Call, Projections, Span
from tieredkv.state.layout import UNLIMITED, whole_age
from tieredkv.state.slots import FREE, take
from tieredkv.state.state import State, Tiers

SPAN = 128  # the work for each token grows with it


def step(plan: Plan, state: State, start: int, inputs: Projections, phases: Tensor) -> Tensor:
    """As `reference.step`, but `state` is left as it is."""
    shape = plan.shape
    tiers = state.unpack(shape, plan.layout)  # only its keys and values are kept up, for their gradients
    state = state.copy(torch.device("cpu"))
    outputs, done, total = [], 0, inputs.keys.shape[1]
    while done < total:
        position = start + done
        span = slice(done, done + (min(SPAN, plan.layout.pins - position) if position < plan.layout.pins else SPAN))
        queries, keys, values = (each[:, span] for each in inputs[:3])
        found = state.bank_stats.to(torch.float64, copy=True)
        given = Projections(queries, keys, values, inputs.scale, inputs.softcap)
        journal = _choose(plan, state, position, given, phases[span])

        queries = queries.to(shape.precise_dtype).unflatten(0, (shape.heads, shape.group)) * inputs.scale
        queries, keys = (shape.rotary.turn(each.to(shape.precise_dtype), phases[span]) for each in (queries, keys))
        fresh = Projections(queries, keys, values.to(shape.precise_dtype), 1.0, inputs.softcap)
        outputs.append(_read(plan, tiers, position, fresh, journal, found).flatten(0, 1))
        reference.write(tiers, position, fresh)
        done += keys.shape[1]
    return torch.cat(outputs, 1)


def _choose(plan: Plan, state: State, position: int, inputs: Projections, phases: Tensor) -> Journal:
    queries, keys, values = (each.detach().cpu()[None] for each in inputs[:3])
    tokens, phases = keys.shape[2], phases[None].contiguous()
    journal = Journal(plan.shape.heads, plan.layout, position, tokens)
    span = Span(plan.rule, plan.shape, plan.layout, plan.heads, state, 0, range(tokens), journal.table)
    out = queries.new_empty(queries.transpose(1, 2).shape)
    given = Projections(queries, keys, values, inputs.scale, inputs.softcap)
    launch([span], Call.unpadded([position], tokens), given, (phases, phases), out)
    return journal


def _read(plan: Plan, tiers: Tiers, position: int, fresh: Projections, journal: Journal, found: Tensor) -> Tensor:
    """Also leaves the bank of `tiers` as the span does."""
    keys, values = _items(tiers, fresh, journal)
    holders = journal.holders.to(keys.device)
    tiers.bank = replace(tiers.bank, keys=take(keys, holders), values=take(values, holders))

    with torch.device("cpu"):
        bias, first_age = _bias_and_age(plan, position, fresh.keys.shape[1], journal, found)
    scores = fresh.queries @ keys[:, None].mT if not plan.layout.reindex else _reindexed(plan, fresh, keys, first_age)
    if fresh.softcap:
        scores = fresh.softcap * (scores / fresh.softcap).tanh()
    return (scores + bias[:, None].to(scores.device)).softmax(-1) @ values[:, None]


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
    """What each token adds to each item's score [heads, tokens, items], and the items' ages at the first token."""
    layout, rule, heads = plan.layout, plan.rule, plan.shape.heads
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
    rotary, oldest = plan.shape.rotary, plan.layout.oldest(plan.shape)
    token = torch.arange(fresh.keys.shape[1], device=keys.device)
    age = whole_age(first_age).clamp(-len(token), oldest + 1).float().to(keys.device)
    scores = rotary.turn_by(fresh.queries, token) @ rotary.turn_by(keys, -age)[:, None].mT
    clamped = rotary.turn_by(fresh.queries, token.new_tensor(oldest)) @ keys[:, None].mT
    return torch.where(age[:, None, None] + token[:, None] > oldest, clamped, scores)
