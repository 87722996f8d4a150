"""The reference for how a BudgetedPolicy fills its bank. Gradients pass through all but the selection."""

from dataclasses import replace

import torch
from torch import Tensor

from tieredkv.errors import SpecError
from tieredkv.memory import rules
from tieredkv.memory.layout import FREE, Layout
from tieredkv.memory.policies.budgeted import AgeCap, BudgetedPolicy
from tieredkv.torch.codecs import CODECS
from tieredkv.torch.rotary import rotate_by, whole_age
from tieredkv.torch.slots import Slots, take
from tieredkv.torch.tiers import Tiers


def slot_bias(policy: BudgetedPolicy, bank: Slots, position: int) -> Tensor:
    """What the token at `position` adds to each slot's logit."""
    return bank.bias


def observe(policy: BudgetedPolicy, tiers: Tiers, queries: Tensor, position: int) -> None:
    """Takes note of scaled queries [heads, group, tokens, width], the first of which is at `position`."""
    if policy.merges:
        moments = torch.stack([queries.sum((1, 2)), queries.square().sum((1, 2))], 1)
        tiers.probes = tiers.probes + (1 - rules.PROBE_DECAY) / (tiers.layout.block * tiers.shape.group) * moments


def absorb(policy: BudgetedPolicy, tiers: Tiers, demoted: Slots, position: int) -> None:
    """Takes `demoted`, which may be empty, into `tiers.bank`: a block has ended just before `position`."""
    if len(demoted):
        bank, fade = tiers.bank, policy.kernel_rule(tiers.shape, tiers.layout).fade
        attention, count = policy.attention_decay * bank.attention, rules.COUNT_DECAY * bank.count
        bank = replace(bank, attention=attention, count=count, score=bank.score - fade * bank.occupied)
        slots = bank.first(tiers.layout.bank_used(position - 1)).join(demoted)
        slots = offset_rounding(tiers, shrink(policy, tiers, slots, tiers.layout.bank))
        tiers.record("births", len(demoted))
        tiers.bank = slots.join(bank.after(len(slots)))
    if policy.merges:
        tiers.probes = rules.PROBE_DECAY * tiers.probes
    _cap_ages(tiers, position, policy.leaks)


def offset_rounding(tiers: Tiers, slots: Slots) -> Slots:
    """Rounding a key to 4 bits shifts its logit much alike for all queries. The bias takes back the mean shift."""
    if tiers.layout.key_codec != "4" or not tiers.layout.probes:
        return slots
    codec, keys, ranges = CODECS["4"], slots.keys.detach(), tiers.ranges[:, :2]
    error = keys - codec.decode(codec.encode(keys, ranges), ranges)
    return replace(slots, bias=slots.bias + (error * tiers.probes[:, :1].detach()).sum(-1))


def _cap_ages(tiers: Tiers, position: int, leaks: bool) -> None:
    cap = AgeCap.of(tiers.shape, tiers.layout)
    if position >= cap.first_cap and (position - cap.first_cap) % cap.period == 0:
        tiers.round_bank()
        bank = tiers.bank
        excess = (bank.age - cap.age).clamp(min=0)
        keys = bank.keys if tiers.layout.reindex else rotate_by(tiers.shape.rotary, bank.keys, excess)
        leaked = bank.bias - excess / cap.age
        bias = leaked if leaks else leaked.maximum(bank.bias.clamp(max=0))
        tiers.bank = replace(bank, keys=keys, bias=bias, age=bank.age - excess)


def shrink(policy: BudgetedPolicy, tiers: Tiers, slots: Slots, capacity: int) -> Slots:
    """`slots`, made no more than `capacity`."""
    layout = tiers.layout
    # Keys are compared and pooled as queries see them.
    rotates = policy.merges and layout.reindex and len(slots) > capacity
    if rotates:
        slots = replace(slots, keys=tiers.rotate_by_age(slots.keys, slots.age + layout.block - 1))
    while len(slots) > capacity:
        slots = _make_room(policy, tiers, slots, min(len(slots) - capacity, max(layout.block, len(slots) // 4)))
    if rotates:
        age = whole_age(slots.age.detach())
        slots = replace(slots, keys=tiers.rotate_by_age(slots.keys, age + layout.block - 1, -1), age=age)
    return slots


def _selected(policy: BudgetedPolicy, tiers: Tiers, slots: Slots, surplus: int) -> tuple[Tensor, Tensor | None]:
    if policy.gives("choose"):
        return policy.choose(slots, surplus, tiers.probes)
    layout = tiers.layout
    if policy.gives("score"):
        scores = policy.score(slots, tiers.layer)
        if scores.shape != slots.bias.shape:
            raise SpecError(
                f"{policy.name} must give scores of size {list(slots.bias.shape)}, not {list(scores.shape)}"
            )
        slots, layout = (
            replace(slots, score=scores.to(slots.bias.dtype).nan_to_num()),
            replace(layout, stats=("score",)),
        )
    return select(policy.kernel_rule(tiers.shape, layout), layout, slots, surplus, tiers.probes)


def _make_room(policy: BudgetedPolicy, tiers: Tiers, slots: Slots, surplus: int) -> Slots:
    capacity = len(slots) - surplus
    with torch.no_grad():
        sources, targets = _selected(policy, tiers, slots, surplus)
    own = torch.arange(len(slots), device=sources.device).expand(len(sources), -1)
    gone = torch.zeros_like(own, dtype=torch.bool).scatter(1, sources, True)
    if gone.is_cpu and ((gone.sum(1) != surplus).any() or (targets is not None and gone.gather(1, targets).any())):
        raise ValueError(f"{policy.name} must choose {surplus} distinct slots a head, and merge them into others")
    if targets is not None:
        pull = slots.bias + (slots.keys * tiers.probes[:, :1]).sum(-1) if policy.merges else slots.bias
        gain = rules.POOL_GAIN if policy.kernel_rule(tiers.shape, tiers.layout).pools else 1.0
        slots = pool(slots, own.scatter(1, sources, targets), pull, "bound", gain)
    tiers.record("deaths" if targets is None else "merges", surplus)

    # Survivors beyond the capacity move into the holes.
    holes, movers = gone[:, :capacity], capacity + gone[:, capacity:].int().argsort(dim=1, stable=True)
    return slots.take(torch.where(holes, movers.gather(1, (holes.cumsum(1) - 1).clamp(min=0)), own[:, :capacity]))


def select(
    rule: rules.FoldRule, layout: Layout, slots: Slots, surplus: int, probes: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The slots [heads, surplus] that leave, and if the rule merges, the survivor that each joins."""
    attention = slots.attention + rules.LEAST_ATTENTION
    weight = attention / attention.sum(1, True) + rules.COUNT_WEIGHT * slots.count / slots.count.sum(1, True)
    weight = weight * (1 + rules.TIE_BREAK * torch.arange(len(slots), device=weight.device))
    rank, wanted = slots.attention, surplus
    if "score" in layout.stats:
        rank = slots.score.masked_fill(slots.age < rule.protected, torch.inf).masked_fill(~slots.occupied, -torch.inf)
    elif rule.merges:  # of more light slots, those that are cheapest to lose
        rank, wanted = weight, min(len(slots) - 1, max(rules.CANDIDATES * layout.block, 2 * surplus))
    order = rank.argsort(dim=1, stable=True)
    candidates = order[:, :wanted]
    if not rule.merges:
        return candidates, None
    if rule.pools:  # each joins the most similar of the few that rank next
        lowest = order[:, : surplus + rule.pools]
        leaving = torch.arange(surplus, device=order.device).expand_as(candidates)
        gaps = _gaps(slots.take(lowest), leaving, probes)[..., surplus:].nan_to_num(0)
        return candidates, lowest.gather(1, surplus + gaps.argmin(-1))

    light, weight = weight.gather(1, candidates)[..., None], weight[:, None]
    cost = (_gaps(slots, candidates, probes) * (light * weight / (light + weight))).nan_to_num(0)
    into_heavier = cost.masked_fill(weight <= light, torch.inf).amin(-1)
    chosen = into_heavier.argsort(dim=1, stable=True)[:, :surplus]
    sources = candidates.gather(1, chosen)
    gone = torch.zeros_like(slots.occupied).scatter(1, sources, True)
    return sources, take(cost, chosen).masked_fill(gone[:, None], torch.inf).argmin(-1)


def _gaps(slots: Slots, candidates: Tensor, probes: Tensor) -> Tensor:
    """[heads, candidates, slots]: how well recent queries tell two slots apart. It is the Nerode test as a cost."""
    mean_square = torch.lerp(probes[:, 1:], probes[:, 1:].mean(-1, True), rules.PROBE_SHRINK)
    seen_keys = (slots.keys - slots.keys.mean(1, True)) * mean_square.sqrt()
    # Without the floor, repeated tokens tie at zero in the first layer and rounding picks the merge.
    floor = rules.VALUE_FLOOR * slots.values.square().sum(-1, True).mean(1, True)
    value_gap = torch.cdist(take(slots.values, candidates), slots.values).square() + floor
    return torch.cdist(take(seen_keys, candidates), seen_keys).square() * value_gap


def pool(slots: Slots, home: Tensor, pull: Tensor, bias_rule: str, gain: float = 1.0) -> Slots:
    """Slot i merges into slot `home[:, i]`, and is freed unless that is itself.

    A group's key, value and age are means, weighted by the softmax of `pull` [heads, slots] within the group.
    Its bias is the log of its summed mass ("sum"), that of its heaviest member ("max"), or the largest bias
    with which it outweighs its members together at no query ("bound"). That is their mean bias plus the entropy of
    their shares, of which it takes the part `gain`.
    """

    def summed(tensor: Tensor) -> Tensor:
        index = home if tensor.dim() == 2 else home[..., None].expand_as(tensor)
        return torch.zeros_like(tensor).scatter_add(1, index, tensor)

    def greatest(tensor: Tensor) -> Tensor:
        return torch.full_like(tensor, FREE).scatter_reduce(1, home, tensor, "amax", include_self=False)

    def log_shares(logits: Tensor) -> Tensor:
        below_top = logits - greatest(logits.detach()).gather(1, home)
        return below_top - summed(below_top.exp()).gather(1, home).log()

    log_share = log_shares(pull)
    share = log_share.exp()
    if bias_rule == "max":
        bias = greatest(slots.bias)
    else:
        # At shares in proportion to mass, the bound is the log of the summed mass.
        log_weight = log_share if bias_rule == "bound" else log_shares(slots.bias)
        bias = summed(log_weight.exp() * (slots.bias - gain * log_weight))
    keys, values = summed(share[..., None] * slots.keys), summed(share[..., None] * slots.values)
    leaves = home != torch.arange(len(slots), device=home.device)
    score = greatest(slots.score.masked_fill(leaves & ~slots.occupied, FREE))  # a free slot's 0 is no score
    stats = summed(share * slots.age), summed(slots.attention), summed(slots.count), score
    return Slots(keys, values, bias, *stats).free(leaves)
