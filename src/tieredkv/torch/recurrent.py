"""A mixer's step over ragged rows. The mixer itself is the runtime's, and takes only rows of one length."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from tieredkv.memory.architecture import MixerShape
from tieredkv.memory.recurrent import Recurrent
from tieredkv.torch.arena import as_array, as_tensor, torch_dtype
from tieredkv.torch.batch import Batch

# (inputs [rows, tokens, hidden], each part [rows, ...], which it may not write to) -> the outputs and the new parts
Mix = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]


def step(batch: Batch, shape: MixerShape, mix: Mix, inputs: Tensor) -> Tensor:
    """[tokens, hidden] -> [tokens, hidden]. Rows with as many tokens as each other share one call of `mix`."""
    by_count = defaultdict(list)
    for row, (_, first, count) in zip(batch.rows, batch.places, strict=True):
        row.is_stepping = True
        for part in shape.parts:
            if (held := row.recurrent.get(part.name)) is None:
                held = torch.zeros(part.size, dtype=torch_dtype(part.dtype), device=inputs.device)
            elif not isinstance(held, Tensor):  # it comes from a file
                held = as_tensor(held)
            row.recurrent[part.name] = held.to(inputs.device)
        if count:
            by_count[count].append((row, first))

    outputs: dict[int, Tensor] = {}  # by first token
    for count, members in by_count.items():
        rows, firsts = zip(*members, strict=True)
        given = _stacked([inputs[first : first + count] for first in firsts])
        states = [_stacked([row.recurrent[part.name] for row in rows]) for part in shape.parts]
        at_once = shape.resumes or not any(row.history.length for row in rows)
        pieces = []
        for piece in given.split(count if at_once else 1, 1):
            out, states = mix(piece, states)
            pieces.append(out)
        outputs.update(zip(firsts, torch.cat(pieces, 1), strict=True))
        for part, state in zip(shape.parts, states, strict=True):
            for row, own in zip(rows, state.detach(), strict=True):
                row.recurrent[part.name] = own.clone() if len(rows) > 1 else own  # a view would keep them all alive
    return torch.cat([outputs[first] for first in sorted(outputs)]) if outputs else torch.zeros_like(inputs)


def in_numpy(parts: Recurrent) -> Recurrent:
    return {name: as_array(part) if isinstance(part, Tensor) else part for name, part in parts.items()}


def _stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
