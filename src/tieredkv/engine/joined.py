"""Memories of different ages and layouts, read as one batch."""

from copy import copy
from dataclasses import replace
from itertools import groupby

from torch import Tensor

from tieredkv.engine.memory import Memory, Row
from tieredkv.state.call import Call, Projections


class Joined(Memory):
    """Its rows are its members' own, so they advance with it. Neighbours with one layout share a launch."""

    def __init__(self, members: list[Memory]) -> None:
        """Each member has one row, or has read nothing."""
        vars(self).update(members[0].__getstate__())
        self._members = members
        self._groups: list[tuple[Memory, slice]] = []
        self._calls: list[Call] = []
        self.rows = []
        for member in members:
            member.require_whole()
            member.forget_launches()  # its states may be replaced without its knowing
            member.rows = member.rows if member.columns_seen else [Row()]
        for _, neighbours in groupby(members, lambda member: (member.policy, member.allotment, member.kept)):
            alike, start = list(neighbours), len(self.rows)
            self.rows += [member.rows[0] for member in alike]
            group = copy(alike[0])
            group.rows, group.columns_seen = self.rows[start:], 1  # with no columns it would make rows of its own
            self._groups.append((group, slice(start, len(self.rows))))
        self.columns_seen = max(1, *(member.columns_seen for member in members))

    def _begun(self, call: Call) -> Call:
        self._calls = [
            group._begun(
                replace(call, starts=call.starts[at], counts=call.counts[at], columns=call.columns[at], phases={})
            )
            for group, at in self._groups
        ]
        return call

    def step(
        self, index: int, call: Call, inputs: Projections, differentiable: bool = False, out: Tensor | None = None
    ) -> Tensor:
        self._layers_done = index + 1
        if len(self._groups) == 1:
            return self._groups[0][0].step(index, self._calls[0], inputs, out=out)
        out = inputs.queries.new_empty(inputs.queries.transpose(1, 2).shape) if out is None else out
        for (group, at), own in zip(self._groups, self._calls, strict=True):
            queries, keys, values = (each[at] for each in inputs[:3])
            group.step(index, own, Projections(queries, keys, values, inputs.scale, inputs.softcap), out=out[at])
        return out

    def finish(self, call: Call, ids: Tensor) -> None:
        for (group, at), own in zip(self._groups, self._calls, strict=True):
            group.finish(own, ids[at])
        for memory in (self, *self._members):
            memory.columns_seen += ids.shape[1]
        self._layers_done = 0
