"""When a CPU runs a model in bfloat16 unasked, and how the model then keeps its float32 calibration."""

from typing import Any

import torch

from tieredkv import calibrations
from tieredkv.runtimes.transformers import identity
from tieredkv.runtimes.transformers.families import describe
from tieredkv.runtimes.transformers.linear import is_native
from tieredkv.runtimes.transformers.versions import text_part


def suits_bfloat16(config: Any) -> bool:
    """A checkpoint of another type would lose bits, and a float16 one can then recall nothing."""
    return config.dtype == torch.bfloat16 and not hasattr(config, "quantization_config") and is_native(torch.bfloat16)


def float32_calibration(model: Any) -> calibrations.Scores | None:
    """What is kept for the same checkpoint in float32, whose weights are exactly these, widened."""
    decoder = text_part(model)
    samples = identity.sampled(decoder)
    for name, weight in decoder.named_parameters():
        narrow = [torch.frombuffer(bytearray(part), dtype=weight.dtype) for part in samples[name]]
        samples[name] = [part.float().numpy().tobytes() for part in narrow]
    shapes = describe(model, decoder.config.max_position_embeddings, short_factors=True).shapes  # as a fingerprint has
    return calibrations.find(identity.fingerprint(samples, shapes), [shape.heads for shape in shapes])
