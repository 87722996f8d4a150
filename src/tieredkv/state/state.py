"""The stored state of some heads of one layer of one sequence, and its unpacked form."""

from dataclasses import dataclass, fields, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tieredkv.state import quantise
from tieredkv.state.layout import EVENTS, SLOT_STATS, LayerShape, Layout, whole_age
from tieredkv.state.slots import FREE, Slots

GROWTH = 256  # slots that a growing state adds at a time
_UNPACKED_AS_THEY_ARE = ("keys", "values", "heat", "probes", "registers", "ranges")


@dataclass
class Tiers:
    """A state unpacked to at least float32. Its tensors are replaced, never written to, so gradients can flow."""

    shape: LayerShape
    layout: Layout
    keys: Tensor
    values: Tensor
    heat: Tensor
    bank: Slots
    probes: Tensor
    registers: Tensor
    events: Tensor
    ranges: Tensor  # the centre and spread of keys, then of values, by which the bank is quantised

    def turn_by_age(self, keys: Tensor, age: Tensor, direction: int = 1) -> Tensor:
        """Unturned keys as an unturned query sees them at `age`, rounded and clamped. A `direction` of -1 undoes it."""
        return self.shape.rotary.turn_by(keys, -direction * whole_age(age).clamp(max=self.layout.oldest(self.shape)))

    def rounded(self, vectors: Tensor) -> Tensor:
        """`vectors` as they would come back from storage, so that results do not depend on where calls end."""
        return vectors.to(self.shape.dtype).to(vectors.dtype)

    def round_bank(self) -> None:
        """Gradients pass straight through."""
        keys, values = self.loaded(*self.stored_bank())
        bank = self.bank
        if torch.is_grad_enabled():
            keys, values = keys + (bank.keys - bank.keys.detach()), values + (bank.values - bank.values.detach())
        self.bank = replace(bank, keys=keys, values=values)

    def stored_bank(self) -> tuple[Tensor, Tensor]:
        """The bank's keys and values in the form that a state holds."""
        keys, values, layout = self.bank.keys.detach(), self.bank.values.detach(), self.layout
        if not layout.quantised:
            return keys.to(self.shape.dtype), values.to(self.shape.dtype)
        of_keys, of_values = self.ranges.chunk(2, 1)
        return quantise.encode(keys, of_keys, layout.key_bits), quantise.encode(values, of_values, layout.value_bits)

    def loaded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The reverse of `stored_bank`."""
        layout, precise = self.layout, self.shape.precise_dtype
        if not layout.quantised:
            return keys.to(precise), values.to(precise)
        of_keys, of_values = self.ranges.chunk(2, 1)
        return quantise.decode(keys, of_keys, layout.key_bits), quantise.decode(values, of_values, layout.value_bits)

    def record(self, event: str, times: Tensor | int) -> None:
        """Count one of EVENTS, `times` [heads] times."""
        self.events[:, EVENTS.index(event)] += times


@dataclass
class State:
    """`Layout.tensors` gives the sizes. `keys` and `values` hold the pinned tokens, then the circular buffer."""

    keys: Tensor
    values: Tensor
    heat: Tensor
    bank_keys: Tensor
    bank_values: Tensor
    bank_stats: Tensor
    probes: Tensor
    registers: Tensor
    events: Tensor
    ranges: Tensor

    # A tensor made in inference mode could not be written to outside it, hence the decorators.
    @classmethod
    @torch.inference_mode(False)
    def empty(cls, shape: LayerShape, layout: Layout, device: torch.device) -> "State":
        sizes = layout.tensors(shape)
        state = cls(**{name: torch.zeros(size, dtype=dtype, device=device) for name, (size, dtype) in sizes.items()})
        state.bank_stats[:, :1] = FREE
        return state

    @torch.inference_mode(False)
    def copy(self, device: torch.device | None = None) -> "State":
        return State(**{name: tensor.to(device or tensor.device, copy=True) for name, tensor in vars(self).items()})

    @torch.inference_mode(False)
    def grow(self, tokens: int) -> None:
        missing = -(-tokens // GROWTH) * GROWTH - self.keys.shape[1]
        if missing > 0:
            self.keys, self.values = F.pad(self.keys, (0, 0, 0, missing)), F.pad(self.values, (0, 0, 0, missing))

    @classmethod
    def restored(
        cls, shape: LayerShape, layout: Layout, tokens: int, tensors: dict[str, Tensor], prefix: str
    ) -> "State":
        """On the CPU. Sizes come from a file's header, so nothing is allocated that its tensors do not bear out."""
        needed = layout.nbytes(shape) + layout.grows * tokens * shape.token_bytes
        names = (prefix + each.name for each in fields(cls))
        if needed > sum(tensors[name].nbytes for name in names if name in tensors):
            raise ValueError(f"a tensor of {prefix[:-1]} is missing, or has the wrong size or type")
        state = cls.empty(shape, layout, torch.device("cpu"))
        if layout.grows:
            state.grow(tokens)
        state.fill(tensors, prefix)
        return state

    def fill(self, tensors: dict[str, Tensor], prefix: str) -> None:
        """Take the values of saved tensors, which must be of just the sizes and types that are here."""
        for name, mine in vars(self).items():
            if mine.numel():
                saved = tensors[prefix + name]
                if (saved.shape, saved.dtype) != (mine.shape, mine.dtype):
                    raise ValueError(f"{prefix}{name} has the wrong size or type")
                mine.copy_(saved)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values())

    def is_finite(self) -> bool:
        numbers = (quantise.scales(each) if each.dtype == torch.uint8 else each for each in vars(self).values())
        return all(tensor.isfinite().all() for tensor in numbers)

    def unpack(self, shape: LayerShape, layout: Layout) -> Tiers:
        def precise(tensor: Tensor) -> Tensor:
            return tensor.to(shape.precise_dtype, copy=True)

        stats = F.pad(self.bank_stats, (0, 0, 0, len(SLOT_STATS) - layout.slot_stats))
        copies = {name: precise(getattr(self, name)) for name in _UNPACKED_AS_THEY_ARE}
        bank = Slots(self.bank_keys, self.bank_values, *stats.unbind(1))
        tiers = Tiers(shape, layout, bank=bank, events=self.events, **copies)
        keys, values = tiers.loaded(self.bank_keys, self.bank_values)
        tiers.bank = replace(bank, keys=keys, values=values).map(precise)
        return tiers

    @torch.no_grad()
    def pack(self, tiers: Tiers) -> None:
        for name in _UNPACKED_AS_THEY_ARE:
            getattr(self, name).copy_(getattr(tiers, name))
        keys, values = tiers.stored_bank()
        self.bank_keys.copy_(keys)
        self.bank_values.copy_(values)
        for index, name in enumerate(SLOT_STATS[: tiers.layout.slot_stats]):
            self.bank_stats[:, index] = getattr(tiers.bank, name)
