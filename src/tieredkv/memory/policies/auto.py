"""`budget=auto`: the budget that suits a model and a machine, with pinned tokens on top of it."""

from bisect import bisect_right
from dataclasses import replace
from typing import TypeGuard

from tieredkv.errors import SpecError
from tieredkv.memory.layout import LayerShape, cache_bytes, tokens_in
from tieredkv.memory.policies.adaptive import EXACT_TOKENS, PACKED_BLOCK, Adaptive
from tieredkv.memory.policies.base import Policy
from tieredkv.memory.policies.options import AUTO, MOST_SLOTS
from tieredkv.sizes import readable

LEAST_EXACT_TOKENS = 256  # however little memory is free
WEIGHTS_SHARE = 0.25  # a budget may cost this share of the weights' bytes, if that is more than EXACT_TOKENS cost
FREE_SHARE = 0.25  # of the free memory. The rest is for the fork that a turn makes, and for the repack
ROUNDING = 256  # tokens. It keeps the budget the same when an adapter adds a few weights


def is_auto(policy: Policy) -> TypeGuard[Adaptive]:
    return isinstance(policy, Adaptive) and policy.budget == AUTO


def resolve(policy: Policy, shapes: tuple[LayerShape, ...], weight_bytes: int, free_bytes: int | None) -> Policy:
    """`policy` with a number in place of `budget=auto`. Any other policy is returned as it is.

    `free_bytes` is the free memory of the devices that will hold the cache, or None for no limit.
    """
    if not is_auto(policy):
        return policy

    def most_exact_tokens(nbytes: float) -> int:
        most = tokens_in(shapes, nbytes, MOST_SLOTS)
        return bisect_right(range(1, most + 1), most, key=lambda tokens: policy.budget_for(shapes, tokens))

    exact = max(EXACT_TOKENS, most_exact_tokens(WEIGHTS_SHARE * weight_bytes) // ROUNDING * ROUNDING)
    exact = min(exact, shapes[0].trained_length)
    if free_bytes is not None and (fitting := most_exact_tokens(FREE_SHARE * free_bytes)) < exact:
        # A power of two, so that the budget does not follow every small change in the free memory.
        exact = min(exact, 1 << (max(fitting, LEAST_EXACT_TOKENS).bit_length() - 1))
    return replace(policy, budget=min(policy.budget_for(shapes, exact), MOST_SLOTS))


def pinned_on_top(policy: Adaptive, shapes: tuple[LayerShape, ...], pins: int, free_bytes: int | None) -> Adaptive:
    """`policy`, which `resolve` gave, with more pins and a budget that pays for them.

    The pins take from the rest of the budget only where the free memory has no room for both.
    """
    trained = shapes[0].trained_length
    if pins > min(trained - 2 * PACKED_BLOCK, MOST_SLOTS):
        raise SpecError(f"{pins} pinned tokens do not fit the trained length of {trained}")
    pinned = replace(policy, pins=pins)
    budget = policy.tokens(shapes) + pins - policy.pins
    if free_bytes is not None:
        least = min(budget, pinned.budget_for(shapes, LEAST_EXACT_TOKENS))
        if 2 * (needed := cache_bytes(shapes, least)) > free_bytes:  # with one fork
            sizes = f"{readable(2 * needed)} of memory, and {readable(free_bytes)} is free"
            raise SpecError(f"{pins} pinned tokens need {sizes}")
        budget = max(least, tokens_in(shapes, FREE_SHARE * free_bytes, budget))
    return replace(pinned, budget=min(budget, MOST_SLOTS))
