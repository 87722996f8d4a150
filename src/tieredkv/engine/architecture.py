"""A model, as far as the engine knows it."""

from dataclasses import dataclass

from tieredkv.state.layout import UNLIMITED, LayerShape


@dataclass(frozen=True)
class Architecture:
    """A model as its caches remember it. It holds no tensor and no reference to the model."""

    name: str
    fingerprint: str
    shapes: tuple[LayerShape, ...]
    learned_positions: bool
    limit: int = UNLIMITED  # the most tokens that a sequence may have
    limit_reason: str = ""
    weights: str = ""  # like `fingerprint` and `adapters`, a digest that the runtime makes
    adapters: str = ""
    checkpoint: str = ""  # like `weights`, but the same in every dtype

    @property
    def dtype(self) -> str:
        return str(self.shapes[0].dtype).removeprefix("torch.")
