"""The page pool: which pages of the KV cache are in use, and which hold a prefix that can be found again."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable

NO_PAGE = 0
"""Never handed out. It stands for a page that a window has left behind, and takes the writes of idle rows."""


class PagePool:
    """Hands out the pages 1 to `size`, and counts their references. It knows nothing of models.

    A page that was published keeps its contents after its last reference has gone, until no other page is free. Those
    that were released longest ago are then overwritten first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.references: Counter[int] = Counter()
        self._touched = 0  # pages above this one have never been used, so a CPU has given them no memory yet
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.size - len(self.references)

    def allocate(self) -> int:
        """A page with one reference, whose contents are undefined. The caller must have checked `free`."""
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.size:
            page = self._touched = self._touched + 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        """Add a reference to each of these pages, which are in use or have just been found."""
        for page in filter(None, pages):
            self.references[page] += 1
            self._evictable.pop(page, None)

    def release(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self.references[page] -= 1
            if self.references[page]:
                continue
            del self.references[page]
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, key: Hashable) -> None:
        """Let a full page be found by `key`, unless another page has those contents already."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def find(self, key: Hashable) -> int:
        """The page that was published under `key`, or `NO_PAGE`."""
        return self._page_of.get(key, NO_PAGE)

    def forget(self) -> None:
        """Let no page be found that was published until now."""
        self._blank += self._evictable
        self._evictable, self._page_of, self._key_of = OrderedDict(), {}, {}
