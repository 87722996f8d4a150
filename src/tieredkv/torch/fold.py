"""Attend, select and pool in plain PyTorch, on any device. Gradients pass through all but the selection."""

import torch
from torch import Tensor

from tieredkv.memory import rules
from tieredkv.memory.layout import Layout
from tieredkv.torch.slots import FREE, Slots, take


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
    candidates = rank.argsort(dim=1, stable=True)[:, :wanted]
    if not rule.merges:
        return candidates, None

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


def pool(slots: Slots, home: Tensor, pull: Tensor, bias_rule: str) -> Slots:
    """Slot i merges into slot `home[:, i]`, and is freed unless that is itself.

    A group's key, value and age are means, weighted by the softmax of `pull` [heads, slots] within the group.
    Its bias is the log of its summed mass ("sum"), that of its heaviest member ("max"), or the largest bias
    with which it outweighs its members together at no query ("bound").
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
        bias = summed(log_weight.exp() * (slots.bias - log_weight))
    keys, values = summed(share[..., None] * slots.keys), summed(share[..., None] * slots.values)
    stats = summed(share * slots.age), summed(slots.attention), summed(slots.count), greatest(slots.score)
    pooled = Slots(keys, values, bias, *stats)
    return pooled.free(home != torch.arange(len(slots), device=home.device))
