"""The memory of a whole model: independent rows, each with a state for each part of each layer."""

from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tieredkv.engine import layer
from tieredkv.errors import InputError, StateError, UnsupportedError
from tieredkv.policies.allotment import Allotment
from tieredkv.policies.base import Policy
from tieredkv.policies.pinning import keeping
from tieredkv.state.call import Call, Projections
from tieredkv.state.history import OPENING, History
from tieredkv.state.layout import EVENTS, UNLIMITED, LayerShape
from tieredkv.state.state import State
from tieredkv.state.validity import history_of

__all__ = ["OPENING", "History", "Memory", "Row"]


@dataclass(eq=False)
class Row:
    history: History = History()
    states: list[list[State]] = field(default_factory=list)  # [layer][part], each made when its layer first runs

    def copy(self) -> "Row":
        return replace(self, states=[[state.copy() for state in parts] for parts in self.states])

    @property
    def every_state(self) -> list[State]:
        return [state for parts in self.states for state in parts]


class Memory:
    """A pass is `begin`, then `step` for each layer in order, then `finish`."""

    def __init__(
        self, policy: Policy, shapes: tuple[LayerShape, ...], allotment: Allotment | None = None, kept: int = 0
    ) -> None:
        """Without an `allotment` it treats all heads alike. `kept` pinned tokens outlast the model's own window."""
        self.policy, self.shapes, self.kept = policy, shapes, kept
        planner, seen_as = keeping(policy, shapes, kept)
        self.allotment = allotment or planner.allot(seen_as, None)
        self.plans = planner.plan(seen_as, self.allotment)
        if not planner.is_built_in:  # the kernels trust a plan's sizes and its policy's positions
            self.plans = tuple(tuple(plan.without_kernels() for plan in parts) for parts in self.plans)
        self.rows: list[Row] = []
        self.columns_seen = 0
        self.use_kernels = True
        self._layers_done = 0
        turnings = [(plan.shape.rotary, plan.shape.window, plan.layout.reindex) for plan, *_ in self.plans]
        self._turns_like = [turnings.index(each) for each in turnings]  # such layers share their phases
        self._repacks_at = {plan.repack_at for parts in self.plans for plan in parts}
        self._repeats: dict[int, layer.Repeat] = {}  # by layer
        self._repeated_rows: list[Row] = []

    def __getstate__(self) -> dict[str, Any]:
        """Launches hold addresses. A copy has others, and sending it to another process moves the original's too."""
        self.forget_launches()
        return vars(self) | {"_repeats": {}, "_repeated_rows": []}

    def forget_launches(self) -> None:
        self._repeats, self._repeated_rows = {}, []

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for row in self.rows for state in row.every_state)

    @property
    def row_bytes(self) -> int:
        """The most that a row can come to hold, unless the memory grows."""
        plans = [plan for parts in self.plans for plan in parts]
        return max(sum(plan.after(at).layout.nbytes(plan.shape) for plan in plans) for at in (0, UNLIMITED))

    @property
    def exact_tokens(self) -> int:
        """How many tokens a row holds before it is full, and must lose something."""
        plans = [plan for parts in self.plans for plan in parts if plan.layout.recent < plan.shape.window]
        sizes = (plan.layout.pins + plan.layout.recent + plan.layout.bank for plan in plans)
        return min([*sizes, *self._repacks_at])

    @property
    def counts(self) -> dict[str, int]:
        states = (state for row in self.rows for state in row.every_state)
        events = [state.events.sum(0).tolist() for state in states if state.events.numel()]
        return {name: sum(each[index] for each in events) for index, name in enumerate(EVENTS)}

    def require_whole(self) -> None:
        if self._layers_done:
            raise StateError("this cache was interrupted between two layers; start a new one or load a saved one")

    def begin(self, real: Tensor) -> Call:
        """`real` [rows, columns] is false at padding."""
        return self._begun(Call.of(self._starts(len(real)), real))

    def begin_unpadded(self, rows: int, columns: int) -> Call:
        return self._begun(Call.unpadded(self._starts(rows), columns))

    def _begun(self, call: Call) -> Call:
        steady = call.columns.shape[1] == 1 and not call.is_padded and self._repacks_at.isdisjoint(call.starts)
        if not steady or self.rows != self._repeated_rows:
            self._repeats, self._repeated_rows = {}, list(self.rows) if steady else []
        return call

    def _starts(self, rows: int) -> list[int]:
        self.require_whole()
        if not self.columns_seen:
            self.rows = [Row() for _ in range(rows)]
        if rows != len(self.rows):
            raise InputError(f"this cache holds a batch of {len(self.rows)}, and was given a batch of {rows}")
        return [row.history.length for row in self.rows]

    def step(
        self, index: int, call: Call, inputs: Projections, differentiable: bool = False, out: Tensor | None = None
    ) -> Tensor:
        """The layer's output [rows, columns, query heads, width]. An `out` to hold it must be contiguous."""
        if out is None:
            rows, heads, columns, width = inputs.queries.shape
            out = inputs.queries.new_empty((rows, columns, heads, width))
        fast, like = self.use_kernels and not differentiable, self._turns_like[index]
        if like not in call.phases:
            call.phases[like] = layer.phases_of(self.plans[like][0], call)
        repeat = self._repeats.get(index) if fast and index == self._layers_done else None
        if repeat and not torch.is_grad_enabled() and repeat.form == inputs.form:
            self._layers_done += 1
            repeat.launch.run(call, inputs, call.phases[like], out)
            return out

        self._repeats.pop(index, None)
        plans, shape, device = self.plans[index], self.shapes[index], inputs.keys.device
        # The kernels trust these sizes.
        keys = (len(self.rows), shape.heads, call.columns.shape[1], shape.width)
        queries = (keys[0], keys[1] * shape.group, *keys[2:])
        if index != self._layers_done or (inputs[0].shape, inputs[1].shape, inputs[2].shape) != (queries, keys, keys):
            raise UnsupportedError(f"layer {index} does not run in the order or at the size that its config gives")
        self._layers_done += 1
        for row in self.rows:
            if len(row.states) == index:
                row.states.append([State.empty(plan.shape, plan.layout, device) for plan in plans])
            elif row.states[index][0].keys.device != device:
                row.states[index] = [state.copy(device) for state in row.states[index]]
        states = [row.states[index] for row in self.rows]
        out, repeat = layer.step(plans, states, call, inputs, call.phases[like], out, self.use_kernels, differentiable)
        if repeat and self._repeated_rows:
            self._repeats[index] = repeat
        return out

    def found_by(self, index: int) -> "Memory":
        """A copy that can take the coming step of layer `index`, and no other, so that it can be taken again."""
        twin = copy(self)
        twin.rows = [replace(row, states=list(row.states)) for row in self.rows]
        for row in twin.rows:
            row.states[index:] = [[state.copy() for state in parts] for parts in row.states[index : index + 1]]
        return twin

    def finish(self, call: Call, ids: Tensor) -> None:
        """`ids` [rows, columns] are the tokens that were read."""
        if self._layers_done != len(self.plans):
            raise UnsupportedError(f"only {self._layers_done} of the model's {len(self.plans)} layers used the cache")
        for row, row_ids, columns, count in zip(self.rows, ids, call.columns, call.counts, strict=True):
            row.history = row.history.extended(row_ids, columns[:count], self.columns_seen)
        self.columns_seen += ids.shape[1]
        self._layers_done = 0

    def fork(self) -> "Memory":
        self.require_whole()
        twin = copy(self)
        twin.rows = [row.copy() for row in self.rows]
        return twin

    def select(self, indices: list[int]) -> None:
        """Keep the rows at `indices`. Only a row that is named again is copied."""
        self.require_whole()
        chosen = [self.rows[index] for index in indices]
        self.rows = [row.copy() if any(row is other for other in chosen[:i]) else row for i, row in enumerate(chosen)]

    def export(self) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
        """The rows' histories and tensors, for a file."""
        self.require_whole()
        tensors: dict[str, Tensor] = {}
        for number, row in enumerate(self.rows):
            for index, parts in enumerate(row.states):
                for part, state in enumerate(parts):
                    if not state.is_finite():
                        raise StateError(f"row {number} holds NaN or infinity in layer {index}, so it was not saved")
                    prefix = f"{number}.{index}.{part}."
                    tensors |= {prefix + name: each for name, each in vars(state).items() if each.numel()}
        return [vars(row.history) for row in self.rows if row.states], tensors

    def restore(self, columns_seen: int, histories: list[dict[str, Any]], tensors: dict[str, Tensor]) -> None:
        """The reverse of `export`. Raises KeyError, TypeError or ValueError for anything that it could not write."""
        for number, saved in enumerate(histories):
            row = Row(history_of(saved, columns_seen))
            length = row.history.length
            for index, plans in enumerate(self.plans):
                row.states.append([])
                for part, plan in enumerate(plans):
                    layout, prefix = plan.after(length).layout, f"{number}.{index}.{part}."
                    row.states[index].append(State.restored(plan.shape, layout, length, tensors, prefix))
            self.rows.append(row)
        if self.nbytes != sum(tensor.nbytes for tensor in tensors.values()):
            raise ValueError("it has tensors that this memory has not")
        self.columns_seen = columns_seen
