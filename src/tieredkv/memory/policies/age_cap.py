"""Past the trained length: old slots are held at an age that the model knows, and fade."""

from dataclasses import replace
from typing import NamedTuple

from tieredkv.memory.layout import UNLIMITED, LayerShape, Layout
from tieredkv.torch.tiers import Tiers


class AgeCap(NamedTuple):
    age: int
    first_cap: int
    period: int

    @classmethod
    def of(cls, shape: LayerShape, layout: Layout) -> "AgeCap":
        age, block = shape.trained_length // 2, layout.block
        # A sliding window keeps ages in range by itself. The cap is applied rarely: it rounds a rotated key again.
        first_cap = UNLIMITED if shape.window < UNLIMITED else -(-shape.trained_length // block) * block
        return cls(age, first_cap, period=max(1, age // 8 // block) * block)

    def holding_pins(self, layout: Layout) -> Layout:
        """The pinned tokens are seen from the cap, in one piece and with their keys untouched."""
        return replace(layout, pins_held_from=self.first_cap, pins_held_at=max(self.age, layout.pins + layout.recent))

    def apply(self, tiers: Tiers, position: int, leaks: bool) -> None:
        if position >= self.first_cap and (position - self.first_cap) % self.period == 0:
            tiers.round_bank()
            bank = tiers.bank
            excess = (bank.age - self.age).clamp(min=0)
            keys = bank.keys if tiers.layout.reindex else tiers.shape.rotary.rotate_by(bank.keys, excess)
            tiers.bank = replace(bank, keys=keys, bias=bank.bias - leaks * excess / self.age, age=bank.age - excess)
