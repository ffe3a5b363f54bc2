"""The disjoint-set, or union-find, structure."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    """Every item starts in a set of its own."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def representative(self, item: T) -> T:
        """Returns the one member that stands for the item's whole set."""
        while item in self._parent:
            parent = self._parent[item]
            self._parent[item] = self._parent.get(parent, parent)  # This halves the path for the next search.
            item = self._parent[item]
        return item

    def join(self, first: T, second: T) -> None:
        """Merges the sets of two items. The representative of the first stands for the result."""
        first = self.representative(first)
        second = self.representative(second)
        if first != second:
            self._parent[second] = first

    def groups(self, items: Iterable[T]) -> list[list[T]]:
        """Returns these items, grouped by their set."""
        members = defaultdict(list)
        for item in items:
            members[self.representative(item)].append(item)
        return list(members.values())
