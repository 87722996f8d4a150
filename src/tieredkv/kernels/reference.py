"""The read and the pooling step in plain PyTorch, on any device. Both are differentiable."""

import torch
from torch import Tensor

from tieredkv.state.slots import FREE, Slots


def read(scores: Tensor, bias: Tensor, visible: Tensor, values: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    """One softmax over every slot. Returns the output and the attention.

    scores [heads, group, tokens, slots], bias [heads, slots], visible [tokens, slots], values [heads, slots, width].
    """
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    attention = (scores + bias[:, None, None]).masked_fill(~visible, FREE).softmax(-1)
    return attention @ values[:, None], attention


def pool(slots: Slots, home: Tensor, pull: Tensor, bias_rule: str) -> Slots:
    """Apply a policy's choices: slot i merges into slot `home[:, i]`, and is freed unless that is itself.

    A group's key, value and age are means, weighted by the softmax of `pull` [heads, slots] within the group.
    Its bias is the log of its summed mass ("sum"), that of its heaviest member ("max"), or the largest bias
    with which it outscores its members together at no query ("bound").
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
    pooled = Slots(keys, values, bias, summed(share * slots.age), summed(slots.heat), summed(slots.count))
    return pooled.free(home != torch.arange(len(slots), device=home.device))
