"""The memory of a whole model: a policy's plans, and the independent rows that follow them."""

from copy import copy
from functools import cached_property

from tieredkv.errors import InputError
from tieredkv.memory.layout import EVENTS, UNLIMITED, LayerShape
from tieredkv.memory.policies.base import Policy, in_stages
from tieredkv.memory.policies.head_budgets import HeadBudgets
from tieredkv.memory.policies.window import keeping
from tieredkv.memory.row import Row
from tieredkv.memory.step import Watcher


class Memory:
    def __init__(
        self,
        policy: Policy,
        shapes: tuple[LayerShape, ...],
        budgets: HeadBudgets | None = None,
        kept: int = 0,
        auto: bool = False,
    ) -> None:
        """Without `budgets` it treats all heads alike. `kept` pinned tokens outlast the model's own window.

        `auto` says that the policy's budget was chosen for the user. Rows then begin small and grow to it.
        """
        self.policy, self.shapes, self.kept, self.auto = policy, shapes, kept, auto
        planner, seen_as = keeping(policy, shapes, kept)
        self.budgets = budgets or planner.head_budgets(seen_as, None)
        self.plans = planner.plan(seen_as, self.budgets)
        if auto:
            self.plans = in_stages(self.plans, self.pins)
        self.rows: list[Row] = []
        self.use_kernels = True
        self.watcher: Watcher | None = None

    @property
    def is_provisional(self) -> bool:
        """Whether its head budgets still wait for the model's first calibration."""
        return bool(self.budgets and self.budgets.provisional)

    @property
    def pins(self) -> int:
        return getattr(self.policy, "pins", self.kept)

    @property
    def columns_seen(self) -> int:
        return max((row.columns_seen for row in self.rows), default=0)

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self.rows)

    @property
    def row_bytes(self) -> int:
        """The most that a row's arenas can come to hold, unless the memory grows without end."""
        plans = [plan for layer in self.plans for plan in layer]
        opening = sum(plan.layout.nbytes(plan.shape) for plan in plans)
        return max(opening, sum((plan.packed or plan).layout.nbytes(plan.shape) for plan in plans))

    @cached_property
    def exact_tokens(self) -> int:
        """How many tokens a row holds before it is full or caps their ages, and so loses something."""
        limits = [UNLIMITED]
        for plan in (plan for layer in self.plans for plan in layer):
            if plan.layout.recent < plan.shape.window and not plan.grows:
                limits += [plan.layout.capacity, plan.repack_at]
            if plan.layout.bank:
                limits.append(plan.shape.trained_length)
        return min(limits)

    @property
    def counts(self) -> dict[str, int]:
        arenas = [arena for row in self.rows for arena in row.arenas]
        fields = (arena.field(group, "events") for arena in arenas for group in range(len(arena.table.groups)))
        events = [each.sum(0).tolist() for each in fields if each.shape[1]]
        return {name: sum(each[index] for each in events) for index, name in enumerate(EVENTS)}

    def needs_calibration(self, tokens: int) -> bool:
        """Whether it is provisional, and so many more tokens would take a row to the end of its exact opening."""
        if not self.is_provisional:
            return False
        longest = max((row.history.length for row in self.rows), default=0)
        return longest < self.exact_tokens <= longest + tokens

    def require_whole(self) -> None:
        for row in self.rows:
            row.require_whole()

    def rows_for_step(self, count: int) -> list[Row]:
        """Its rows, of which there must be `count` once it has read anything."""
        self.require_whole()
        if count != len(self.rows):
            if self.columns_seen:
                raise InputError(f"this cache holds a batch of {len(self.rows)}, and was given a batch of {count}")
            self.rows = [Row(self.plans) for _ in range(count)]
        return self.rows

    def with_rows(self, rows: list[Row]) -> "Memory":
        """They may be the rows of other memories of this model, which then advance with it."""
        twin = copy(self)
        twin.rows = rows
        return twin

    def only_row(self) -> Row:
        if not self.columns_seen and len(self.rows) != 1:
            self.rows = [Row(self.plans)]
        (row,) = self.rows
        return row

    def fork(self) -> "Memory":
        self.require_whole()
        return self.with_rows([row.copy() for row in self.rows])

    def select(self, indices: list[int]) -> None:
        """Keep the rows at `indices`. Only a row that is named again is copied."""
        self.require_whole()
        self.rows = [self.rows[at].copy() if at in indices[:i] else self.rows[at] for i, at in enumerate(indices)]
