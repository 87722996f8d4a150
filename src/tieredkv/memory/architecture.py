"""A model, as far as the memory knows it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tieredkv.errors import InputError
from tieredkv.memory.formats import NAMES
from tieredkv.memory.layout import UNLIMITED, LayerShape
from tieredkv.memory.recurrent import Part

TRAINED_LENGTHS = range(2, 1 + (1 << 26))  # that can be given by hand; the kernels keep a table in proportion
SHORTEST_FOR_SCORER = 256  # tokens that a model must be able to read


class MixerShape(NamedTuple):
    """A hybrid's convolution or recurrent layer."""

    parts: tuple[Part, ...]
    resumes: bool  # it goes on from its state when it is given several tokens, and not only when it is given one


@dataclass(frozen=True)
class Architecture:
    """A model as its caches remember it. It holds no tensor and no reference to the model."""

    name: str
    fingerprint: str
    shapes: tuple[LayerShape, ...]  # of the layers that attend
    learned_positions: bool
    limit: int = UNLIMITED  # the most tokens that a sequence may have
    limit_reason: str = ""
    weights: str = ""  # like `fingerprint` and `adapters`, a digest that the runtime makes
    adapters: str = ""
    checkpoint: str = ""  # like `weights`, but the same in every dtype
    norms: str = ""  # for a GGUF file, what it has in common with the model that it was made from
    options: dict[str, str] = field(default_factory=dict, hash=False)  # of its config, beside those in `weights`
    mixers: tuple[MixerShape, ...] = ()
    attention_layers: tuple[int, ...] = ()  # the model's own number for each of `shapes`, if a runtime goes by those

    @property
    def recurrent_parts(self) -> list[Part]:
        return [part for mixer in self.mixers for part in mixer.parts]

    @property
    def recurrent_bytes(self) -> int:
        """What a row holds beside its memory, and outside its budget."""
        return sum(part.nbytes for part in self.recurrent_parts)

    @property
    def longest_text(self) -> int:
        """The most tokens that the stock model reads as it was trained to."""
        return min(self.limit, self.shapes[0].trained_length)

    @property
    def why_no_scorer(self) -> str:
        """Empty if one can be fitted."""
        if len({shape.width for shape in self.shapes}) > 1:
            return "its layers have heads of several widths"
        if self.longest_text < SHORTEST_FOR_SCORER:
            return f"it reads {self.longest_text} tokens, and a scorer needs at least {SHORTEST_FOR_SCORER}"
        return ""

    @property
    def dtype(self) -> str:
        return NAMES[self.shapes[0].dtype]


def checked_length(given: Any) -> int | None:
    if given is not None and (type(given) is not int or given not in TRAINED_LENGTHS):
        raise InputError(f"a trained length is a whole number from 2 to {TRAINED_LENGTHS[-1]:,}, not {given!r}")
    return given
