"""Between a memory and what a state file holds."""

import os
from dataclasses import replace

import numpy as np

from tieredkv.errors import SpecError, StateError
from tieredkv.memory import files, recurrent, spec, validity
from tieredkv.memory.architecture import Architecture
from tieredkv.memory.arena import Arena
from tieredkv.memory.memory import Memory
from tieredkv.memory.policies.adaptive import Adaptive
from tieredkv.memory.policies.auto import is_auto
from tieredkv.memory.policies.head_budgets import COARSE_BITS, FINE_BITS, MERGING, RETRIEVES, HeadBudgets
from tieredkv.memory.policies.scorer import opened
from tieredkv.memory.policies.window import all_slide
from tieredkv.memory.program import program_of
from tieredkv.memory.row import Row, Shard

_MOST_SLOTS = 1 << 30
_BUDGET_SLACK = 1.5  # an even share can fall short of a small budget, by a slot in each head


def exported(model: Architecture, memory: Memory, notes: dict[str, str]) -> tuple[files.Header, list[Arena]]:
    memory.require_whole()
    rows, arenas, states = memory.rows if memory.columns_seen else [], [], []
    for number, row in enumerate(rows):
        arenas.append(_in_one_arena(row))
        states.append({name: np.asarray(part) for name, part in row.recurrent.items()})
        try:
            validity.check_numbers(arenas[-1], row.history.length)
            recurrent.check_numbers(states[-1])
        except ValueError as error:
            raise StateError(f"row {number} holds NaN or infinity, so it was not saved ({error})") from None
    described = model.name, model.fingerprint, model.dtype, spec.in_full(memory.policy), memory.columns_seen
    histories, budgets = [vars(row.history) for row in rows], memory.budgets.layers if memory.budgets else None
    identity = model.shapes[0].trained_length, model.weights, model.adapters
    header = files.Header(*described, histories, notes, budgets, *identity, memory.kept, options=model.options)
    header = replace(header, auto=memory.auto)
    if model.mixers:
        header = replace(header, recurrent=tuple(states))
    if own := memory.budgets:
        header = replace(header, unpinned=own.unpinned, scorer=own.scorer, provisional=own.provisional, bits=own.bits)
    return header, arenas


def _in_one_arena(row: Row) -> Arena:
    row = replace(row, shards=row.shards_with(lambda arena: arena.in_numpy()))
    return row.arenas[0] if len(row.arenas) == 1 else row.gathered(range(len(row.plans)), Arena.empty).arena


def restored(
    model: Architecture, path: files.Source, header: files.Header, arenas: dict[int, Arena], on_cpu: bool = True
) -> Memory:
    """The plans are made again from the spec and the budgets, since the kernels trust their sizes."""
    _require_own(model, path, header)
    try:
        policy, shapes = spec.parse(header.spec), model.shapes
        if header.kept and not (all_slide(shapes) and header.kept <= getattr(policy, "pins", header.kept)):
            raise ValueError(f"it cannot have kept {header.kept} pinned tokens")
        if is_auto(policy) or (header.auto and not isinstance(policy, Adaptive)):
            raise ValueError(f"no cache has the memory {policy}")
        budgets = _budgets(model, header)
        memory = Memory(policy, shapes, budgets, header.kept, header.auto)
        if on_cpu:
            require_room(memory)
        if budgets:  # until the repack no arena bears them out
            even = Memory(policy, shapes, kept=header.kept)
            if not even.budgets or memory.row_bytes > _BUDGET_SLACK * even.row_bytes:
                raise ValueError(f"its head budgets do not fit {policy}")
        for number, saved in enumerate(header.rows):
            memory.rows.append(Row(memory.plans, validity.history_of(saved, header.tokens_seen), header.tokens_seen))
            _fill(memory.rows[-1], arenas.get(number))
            memory.rows[-1].recurrent = dict(header.recurrent[number]) if header.recurrent else {}
            recurrent.check_parts(memory.rows[-1].recurrent, model.recurrent_parts)
    except SpecError as error:
        raise StateError(f"{path} cannot be opened: {error}") from error
    except (IndexError, OverflowError, TypeError, ValueError) as error:
        raise StateError(f"{path} is damaged: its tensors do not match its header ({error})") from error
    return memory


def require_room(memory: Memory) -> None:
    """For a CPU. A GPU reports a failed allocation, but the system kills a process that outgrows main memory."""
    if hasattr(os, "sysconf"):
        needed, present = memory.row_bytes, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > present:
            sizes = f"{needed / 2**30:.0f} GiB, and this machine has {present / 2**30:.0f}"
            raise SpecError(f"{memory.policy} takes {sizes}")


def _budgets(model: Architecture, header: files.Header) -> HeadBudgets | None:
    old = header.allotment and HeadBudgets.of_two_sizes(model.shapes, **header.allotment).layers
    if not (layers := old or header.budgets):
        return None
    if list(map(len, layers)) != [shape.heads for shape in model.shapes]:
        raise ValueError("its head budgets are not those of this model's heads")
    if not all(type(slots) is int and slots > 0 for layer in layers for _, slots in layer):
        raise ValueError("a number of slots is not a whole number above 0")
    if header.unpinned and (len(header.unpinned) != sum(map(len, layers)) or max(header.unpinned) > _MOST_SLOTS):
        raise ValueError("its sizes before pinning are not those of this model's heads")
    if header.bits not in (FINE_BITS, COARSE_BITS):
        raise ValueError("its bits are not among those of `bits=auto`")
    if header.provisional:
        first, rules = spec.parse(header.provisional), {rule for layer in layers for rule, _ in layer}
        fits = isinstance(first, Adaptive) and first.sharing(model.shapes) and rules == {MERGING[RETRIEVES]}
        if not (fits and header.auto and (header.unpinned or header.provisional == header.spec)):
            raise ValueError("its provisional head budgets are not those of its memory")
    if (budgets := HeadBudgets(layers, header.scorer, header.unpinned, header.provisional, header.bits)).learned:
        opened(budgets.scorer, len(budgets.learned), model.shapes[0].width)
    return budgets


def _fill(row: Row, saved: Arena | None) -> None:
    if saved is None:
        row.make_room(0)
        return
    program = program_of(0, row.plans_after(row.history.length))
    theirs, mine = ([(each.layer, each.heads) for each in table.groups] for table in (saved.table, program.table))
    if (theirs, saved.table.fields) != (mine, program.table.fields):
        raise ValueError("a head is missing, or has the wrong size or type")
    for then, now in zip(saved.table.groups, program.table.groups, strict=True):
        if then.rule != now.rule:
            raise SpecError(f"it was filled by the rule {then.rule!r}, and its memory now has {now.rule!r}")
    row.hold(Shard(program, Arena(program.table, saved.data)))


def _require_own(model: Architecture, path: files.Source, header: files.Header) -> None:
    if header.dtype != model.dtype:
        raise StateError(f"{path} was saved from a model in {header.dtype}, and this one is in {model.dtype}")
    if header.weights != model.weights if header.weights else header.fingerprint != model.fingerprint:
        name = " ".join(header.model.split())
        other = name if header.model != model.name else "with other weights or another config"
        raise StateError(f"{path} was saved from another model, {other}")
    for name, now in model.options.items():
        if (saved := " ".join(header.options.get(name, now).split())) != now:
            raise StateError(f"{path} was saved from another model, whose {name} is {saved} and not {now}")
    if header.weights and header.adapters != model.adapters:
        then = "with no adapter"
        if header.adapters:
            then = "under another adapter" if model.adapters else "under an adapter"
        raise StateError(f"{path} was saved from another model, {then}: choose the adapters that were in force then")
    if header.trained_length not in (None, length := model.shapes[0].trained_length):
        raise StateError(f"{path} was saved with a trained length of {header.trained_length:,}, not {length:,}")
