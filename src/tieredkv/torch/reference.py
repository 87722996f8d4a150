"""A layer's step in plain PyTorch. It is the definition, and it runs wherever there is no kernel."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.memory.layout import FREE
from tieredkv.memory.policies.base import Plan, Policy
from tieredkv.memory.policies.papers import KMeans
from tieredkv.memory.step import Projections
from tieredkv.torch import fold, papers
from tieredkv.torch.arena import torch_dtype
from tieredkv.torch.kernels import Span
from tieredkv.torch.rotary import phases, rotate
from tieredkv.torch.slots import Slots
from tieredkv.torch.tiers import Tiers, exact_slots

CHUNK = 256  # the most tokens that attend at once where no bank needs blocks


def step(plan: Plan, tiers: Tiers, span: Span, inputs: Projections, out: Tensor) -> None:
    """Take a span through `tiers`, which are the heads of `plan`, and fill in their part of `out`."""
    shape, layout, policy, heads = plan.shape, tiers.layout, plan.policy, list(plan.heads)
    tokens, start, end = slice(span.first, span.first + span.tokens), span.position, span.position + span.tokens
    mine, pin_queries = rotated(plan, start, inputs, tokens)
    queries, keys, values = mine.queries, tiers.rounded(mine.keys), tiers.rounded(mine.values)
    scores = span.scores[heads] if span.scores is not None and "score" in layout.stats else None

    outputs, position = [], start
    while position < end:
        stop = min(end, position + (layout.block - position % layout.block if layout.bank else CHUNK))
        stop = min(stop, layout.pins) if position < layout.pins else stop
        chunk = slice(position - start, stop - start)
        fresh = mine._replace(queries=queries[:, :, chunk], keys=keys[:, chunk], values=values[:, chunk])
        outputs.append(_attend(policy, tiers, position, fresh, pin_queries[:, :, chunk]))
        write(tiers, position, fresh)
        if layout.bank:
            _rules_of(policy).observe(policy, tiers, fresh.queries, position)
        if layout.bank and stop % layout.block == 0:
            _close_block(
                policy, tiers, stop, None if scores is None else scores[:, len(layout.demoted(start, position)) :]
            )
        position = stop
    out.unflatten(1, (-1, shape.group))[tokens, heads] = torch.cat(outputs, 2).permute(2, 0, 1, 3).to(out.dtype)


def _rules_of(policy: Policy) -> Any:
    """The module that has `slot_bias`, `observe` and `absorb` for this policy."""
    return papers if isinstance(policy, KMeans) else fold


def rotated(plan: Plan, start: int, inputs: Projections, tokens: slice) -> tuple[Projections, Tensor]:
    """The plan's heads [heads, tokens, width], with scaled queries [heads, group, tokens, width]; and those queries as
    they see the pinned tokens.
    """
    shape, layout, rotary, heads = plan.shape, plan.layout, plan.shape.rotary, list(plan.heads)
    queries = inputs.queries[tokens].unflatten(1, (-1, shape.group))[:, heads].permute(1, 2, 0, 3)
    keys, values = (each[tokens, heads].transpose(0, 1).to(torch_dtype(shape.precise_dtype)) for each in inputs[1:3])
    own = torch.arange(start, start + keys.shape[1], device="cpu")
    of_pins = torch.where(own < layout.pins_held_from, own, layout.pins_held_at)
    if layout.reindex:
        own = of_pins = own % layout.block + 1 - layout.block
    queries, turns = queries.to(torch_dtype(shape.precise_dtype)) * inputs.scale, phases(rotary, own)
    keys = keys if layout.reindex else rotate(rotary, keys, turns)
    sink_logits = None if inputs.sink_logits is None else inputs.sink_logits.view(-1, shape.group)[heads].flatten()
    mine = Projections(rotate(rotary, queries, turns), keys, values, 1.0, inputs.softcap, sink_logits)
    return mine, rotate(rotary, queries, phases(rotary, of_pins))


def _attend(policy: Policy, tiers: Tiers, position: int, fresh: Projections, pin_queries: Tensor) -> Tensor:
    """Slots are in the order pinned, ring, chunk, bank."""
    shape, layout, device = tiers.shape, tiers.layout, tiers.keys.device
    pinned, stored = min(position, layout.pins), min(position, layout.pins + layout.recent)
    bank = tiers.bank.first(layout.bank_used(position))
    keys = torch.cat([tiers.keys[:, :stored], fresh.keys, bank.keys], 1)
    values = torch.cat([tiers.values[:, :stored], fresh.values, bank.values], 1)

    slot, token = torch.arange(stored, device=device), torch.arange(fresh.keys.shape[1], device=device)
    age = torch.cat([position - slot[:pinned], 1 + (position - 1 - slot[pinned:]) % layout.recent, -token])
    reach = torch.full_like(age, layout.recent if position >= layout.pins else shape.window)
    reach = reach.masked_fill(age > layout.ring + position % layout.block, 0)  # demoted, but not yet overwritten
    reach[:pinned] = shape.window
    distance = age + token[:, None]
    visible = F.pad((distance >= 0) & (distance < reach), (0, len(bank)), value=True)
    if layout.reindex:
        ahead = layout.block - 1 - position % layout.block
        age = age + ahead
        if position >= layout.pins_held_from:
            age[:pinned] = layout.pins_held_at - slot[:pinned]
        exact_ages = age.expand(shape.heads, -1).to(keys.dtype)
        keys = tiers.rotate_by_age(keys, torch.cat([exact_ages, bank.age + layout.block - 1], 1))

    logits = torch.cat([pin_queries @ keys[:, None, :pinned].mT, fresh.queries @ keys[:, None, pinned:].mT], -1)
    bias = F.pad(_rules_of(policy).slot_bias(policy, bank, position), (len(age), 0))
    out, attention = attend(logits, bias, visible, values, fresh.softcap, fresh.sink_logits)
    if "attention" in layout.stats:
        received = attention.detach().sum((1, 2)) / (layout.block * shape.group)
        of_ring = F.pad(received[:, pinned:stored], (0, layout.recent - stored + pinned))
        tiers.ring_attention = tiers.ring_attention + of_ring
        of_bank = tiers.bank.attention + F.pad(received[:, len(age) :], (0, layout.bank - len(bank)))
        tiers.bank = replace(tiers.bank, attention=of_bank)
    return out


def attend(
    logits: Tensor, bias: Tensor, visible: Tensor, values: Tensor, softcap: float, sink_logits: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """One softmax over every slot. Returns the output and the attention.

    logits [heads, group, tokens, slots], bias [heads, slots], visible [tokens, slots], values [heads, slots, width].
    """
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    attention = softmax((logits + bias[:, None, None]).masked_fill(~visible, FREE), sink_logits)
    return attention @ values[:, None], attention


def softmax(logits: Tensor, sink_logits: Tensor | None) -> Tensor:
    """Of logits [heads, group, tokens, slots]. The share of each sink logit [heads * group] goes to no slot."""
    if sink_logits is None:
        return logits.softmax(-1)
    column = sink_logits.to(logits.dtype).view(*logits.shape[:2], 1, 1).expand(*logits.shape[:3], 1)
    return torch.cat([logits, column], -1).softmax(-1)[..., :-1]


def write(tiers: Tiers, position: int, fresh: Projections) -> None:
    tokens = fresh.keys.shape[1]
    skipped = 0 if position < tiers.layout.pins else max(0, tokens - tiers.layout.recent)
    slots = exact_slots(tiers.layout, torch.arange(position + skipped, position + tokens, device=tiers.keys.device))
    tiers.keys = tiers.keys.index_copy(1, slots, fresh.keys[:, skipped:])
    tiers.values = tiers.values.index_copy(1, slots, fresh.values[:, skipped:])


def _close_block(policy: Policy, tiers: Tiers, position: int, scores: Tensor | None) -> None:
    """`scores` begin with those of the tokens that it demotes."""
    layout, leaving = tiers.layout, tiers.layout.demoted(position - 1, position)
    born = torch.arange(leaving.start, leaving.stop, device=tiers.keys.device)
    slots, zeros = exact_slots(layout, born), tiers.keys.new_zeros((tiers.shape.heads, len(born)))
    attention = tiers.ring_attention[:, slots - layout.pins] if "attention" in layout.stats else zeros
    stats = zeros, position - born + zeros, attention, 1 + zeros, zeros if scores is None else scores[:, : len(born)]
    demoted = Slots(tiers.keys[:, slots], tiers.values[:, slots], *stats)

    tiers.bank = replace(tiers.bank, age=tiers.bank.age + layout.block * tiers.bank.occupied)
    _rules_of(policy).absorb(policy, tiers, demoted, position)
    tiers.round_bank()
    tiers.ring_attention = torch.zeros_like(tiers.ring_attention)
    if position + layout.block > tiers.shape.window:
        expired = tiers.bank.occupied & (tiers.bank.age + layout.block > tiers.shape.window)
        tiers.bank = tiers.bank.free(expired)
        tiers.record("deaths", expired.sum(1))
