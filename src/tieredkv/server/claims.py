"""Tracks who needs each cached state or archive, so that deleting a response also deletes what only it needs."""

from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakSet

Name = TypeVar("Name", bound=Hashable)


class Owner:
    """A response that a client can delete."""

    is_deleted = False  # one that failed, or whose client left, counts as deleted: nothing can go on from it


ANYONE = Owner()  # stands for every request that cannot be deleted


class Claims(Generic[Name]):
    """An owner that has been garbage collected claims nothing."""

    def __init__(self) -> None:
        self._owners: dict[Name, WeakSet[Owner]] = {}

    def add(self, name: Name, owner: Owner) -> None:
        self._owners.setdefault(name, WeakSet()).add(owner)

    def remove(self, name: Name) -> None:
        self._owners.pop(name, None)

    def abandoned(self) -> list[Name]:
        """The names that have no owner left but deleted ones."""
        return [name for name, owners in self._owners.items() if all(each.is_deleted for each in owners)]
