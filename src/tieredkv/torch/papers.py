"""The reference for K-Means Memory and Tiered Memory, token by token as the papers give them.

Where the papers are silent, we chose as follows.

- A token reads itself exactly and is absorbed afterwards. It counts as one of `e`, so `kmeans` is `tiered` with `e=1`
  and no Nerode merges.
- Each token brings the leak, deaths, the insertion and Nerode merges, in that order, so a freed slot is used at once.
- With the default leak and floor, an unmatched token dies after 693 tokens. So births resume within the papers' streams
  of 2,048. The leak is one offset on log mass, which is paid into the slots once an epoch.
- `birth=dpmeans` is the gate at `g=1`, since the papers call them one idea. The gate's running mean distance starts at
  the first distance, and follows a change of subject within some 20 tokens. A refusal counts only while a slot is free.
- The probes are the latest scaled queries of all the heads that share a KV head. Their logits leave out the mass, since
  a merge sums it. With `nerode=32` and `probes=32`, a pass costs less than the attention between two passes.
- Agreement within a tolerance is not transitive. So each centroid joins the first that it agrees with, unless that one
  is itself joining another.
- Under `merge=max`, keys and values are still means by mass, since the paper changes only the logit.
- A centroid's age is its members' mean age by leaked mass, rounded, and less than the trained length.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tieredkv.memory.layout import FREE
from tieredkv.memory.policies.papers import KMeans, Tiered
from tieredkv.memory.rules import DISTANCE_RATE, EPOCH
from tieredkv.torch.fold import pool
from tieredkv.torch.slots import Slots
from tieredkv.torch.tiers import Tiers


def slot_bias(policy: KMeans, bank: Slots, position: int) -> Tensor:
    return torch.where(bank.occupied, policy.beta * (bank.bias - policy.leak_rate * (position % EPOCH)), FREE)


def observe(policy: KMeans, tiers: Tiers, queries: Tensor, position: int) -> None:
    if isinstance(policy, Tiered) and policy.nerode:
        recent = queries[:, -policy.probes :, 0].detach()
        end = (position + 1) * tiers.shape.group
        places = torch.arange(end - recent.shape[1], end, device=queries.device) % policy.probes
        tiers.probes = tiers.probes.index_copy(1, places, recent)


def absorb(policy: KMeans, tiers: Tiers, demoted: Slots, position: int) -> None:
    # The leak is deferred: a slot's log mass is its bias less `leaked`, which is paid off once an epoch.
    leaked = policy.leak_rate * (position % EPOCH)
    if position % EPOCH == 0:
        tiers.bank = replace(tiers.bank, bias=tiers.bank.bias - policy.leak_rate * EPOCH)
    if policy.floor:
        dead = tiers.bank.occupied & (tiers.bank.bias < math.log(policy.floor) + leaked)
        tiers.bank = tiers.bank.free(dead)
        tiers.record("deaths", dead.sum(1))
    if len(demoted):
        _insert(policy, tiers, replace(demoted, bias=demoted.bias + leaked))
    if isinstance(policy, Tiered) and policy.nerode and position % policy.nerode == 0:
        tiers.round_bank()
        home = _nerode_classes(policy, tiers)
        tiers.record("nerode_merges", (home != torch.arange(policy.m, device=home.device)).sum(1))
        tiers.bank = pool(tiers.bank, home, tiers.bank.bias, policy.merge)


def _insert(policy: KMeans, tiers: Tiers, token: Slots) -> None:
    bank, mean_distance = tiers.bank, tiers.registers[:, 0]
    distances = (bank.keys - token.keys).detach().norm(dim=-1).nan_to_num(0)
    distance, nearest = distances.masked_fill(~bank.occupied, torch.inf).min(1)
    has_room, is_empty = ~bank.occupied.all(1), ~bank.occupied.any(1)
    novel = is_empty | (distance > policy.gate * mean_distance) | (policy.gate == 0)
    born = has_room & novel
    tiers.record("births", born)
    tiers.record("merges", ~born)
    tiers.record("refusals", has_room & ~novel)

    updated = torch.where(mean_distance > 0, torch.lerp(mean_distance, distance, DISTANCE_RATE), distance)
    tiers.registers = torch.where(is_empty, mean_distance, updated)[:, None]
    # A free slot has no mass, so a birth is a merge too.
    target = torch.where(born, bank.occupied.int().argmin(1), nearest)
    own = torch.arange(policy.m, device=target.device).expand(len(target), -1)
    slots = bank.join(token)
    tiers.bank = pool(slots, torch.cat([own, target[:, None]], 1), slots.bias, "sum").first(policy.m)


@torch.no_grad()
def _nerode_classes(policy: Tiered, tiers: Tiers) -> Tensor:
    """Each slot joins the first that it agrees with, unless that one is itself joining another."""
    bank = tiers.bank
    keys = tiers.rotate_by_age(bank.keys, bank.age) if policy.rope == "reindex" else bank.keys
    profiles = keys @ tiers.probes.mT
    same_scores = torch.cdist(profiles, profiles, p=torch.inf) <= policy.tau
    value_gap = torch.cdist(bank.values, bank.values, compute_mode="donot_use_mm_for_euclid_dist")
    same_values = value_gap / tiers.shape.width**0.5 <= policy.tv
    own = torch.arange(policy.m, device=keys.device)
    agree = same_scores & same_values & bank.occupied[:, None] & bank.occupied[..., None]
    first = (agree | (own == own[:, None])).int().argmax(-1)
    return torch.where(first.gather(1, first) == first, first, own)
