"""Page allocation and prefix caching for the KV cache. No tensors are held here.

Pages form a tree for each adapter: each follows the page that holds the tokens before its own. A
path from the root therefore spells a prefix, and finding a cached prefix is a walk down the tree. A
page's children are sorted by their tokens, so each step of the walk is a binary search.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from areno.batch.tokens import shared_length

_BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    index: int
    parent: "Page | int"  # a root is its adapter's number
    tokens: tuple[int, ...] = ()  # decoded tokens are listed once the page is full or released
    is_written: bool = True  # False while the current plan computes some of `tokens`
    holders: int = 0


@dataclass(frozen=True)
class Match:
    """A cached prefix: whole pages to share, then the start of a page to copy."""

    pages: list[Page]
    partial: Page | None
    partial_length: int

    @property
    def length(self) -> int:
        return sum(len(page.tokens) for page in self.pages) + self.partial_length


class PagePool:
    def __init__(self, capacity: int, page_size: int) -> None:
        self.capacity = capacity
        self.page_size = page_size
        self.held = 0
        # If set, a cached page is evicted before more than this many are used.
        self.evicts_from: int | None = None
        self.forget()

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def used_after(self, new_pages: int) -> int:
        """Returns what `used` would be after that many calls of `extend`."""
        freely = min(self.used + new_pages, self.evicts_from or self.capacity)
        return min(max(self.used, freely, self.held + new_pages), self.capacity)

    def forget(self) -> None:
        """Drops every cached prefix."""
        assert self.held == 0
        self.used = 0  # the pages from this index on have never been handed out
        # These map a page, or a root, to those of its children that have tokens.
        self._written: dict[Page | int, list[Page]] = defaultdict(list)
        self._planned: dict[Page | int, list[Page]] = defaultdict(list)
        # No request holds these pages. The least recently released is first. A request holds a
        # whole path and releases it from the end, so a page always comes before its parent.
        self._idle: dict[Page, None] = {}
        self._returned: list[int] = []

    def match(self, tokens: Sequence[int], adapter: int = 0) -> Match:
        pages: list[Page] = []
        while True:
            wanted = tuple(tokens[len(pages) * self.page_size : (len(pages) + 1) * self.page_size])
            parent: Page | int = pages[-1] if pages else adapter
            nearest = (
                page
                for children in (self._written, self._planned)  # a written page wins a tie
                for page in _neighbours(children.get(parent, ()), wanted)
            )
            shared = {page: shared_length(page.tokens, wanted) for page in nearest}
            best = max(shared, key=shared.__getitem__, default=None)
            if best is None or shared[best] == 0:
                return Match(pages, None, 0)
            if shared[best] < self.page_size:
                return Match(pages, best, shared[best])
            pages.append(best)

    def fill(self, page: Page, tokens: Sequence[int], is_written: bool) -> None:
        """Lists `page` under `tokens`, which start with any that it was listed under before."""
        if len(tokens) > len(page.tokens):
            self._unlist(page)
            # The tokens become plain ints, or the cache would keep images alive.
            page.tokens, page.is_written = tuple(map(int, tokens)), is_written
            insort(self._siblings(page), page, key=_BY_TOKENS)

    def commit(self) -> None:
        """Marks the pages of the current plan as written."""
        while self._planned:
            for page in self._planned.popitem()[1]:
                page.is_written = True
                insort(self._siblings(page), page, key=_BY_TOKENS)

    def hold(self, pages: Sequence[Page]) -> None:
        for page in pages:
            if page.holders == 0:
                self.held += 1
                self._idle.pop(page, None)
            page.holders += 1

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.holders -= 1
            if page.holders == 0:
                self.held -= 1
                self._idle[page] = None

    def shorten(self, pages: list[Page]) -> Page:
        """Undoes `extend`, for a page that was never filled."""
        self._returned.append(pages[-1].index)
        self.held -= 1
        return pages.pop()

    def extend(self, pages: list[Page], adapter: int = 0) -> Page:
        """Appends an empty page to a held path, evicting a cached one if none is unused."""
        if self._returned:
            index = self._returned.pop()
        elif self.used < self.used_after(1):
            index = self.used
            self.used += 1
        else:
            victim = next(iter(self._idle))
            children = self._written.pop(victim, None)
            assert not children
            del self._idle[victim]
            self._unlist(victim)
            index = victim.index
        pages.append(Page(index, pages[-1] if pages else adapter, holders=1))
        self.held += 1
        return pages[-1]

    def _siblings(self, page: Page) -> list[Page]:
        return (self._written if page.is_written else self._planned)[page.parent]

    def _unlist(self, page: Page) -> None:
        if page.tokens:
            siblings = self._siblings(page)
            del siblings[siblings.index(page, bisect_left(siblings, page.tokens, key=_BY_TOKENS))]


def _neighbours(pages: Sequence[Page], tokens: tuple[int, ...]) -> Sequence[Page]:
    """Returns the sorted `pages` on either side of `tokens`. No other shares more with them."""
    place = bisect_left(pages, tokens, key=_BY_TOKENS)
    return pages[max(0, place - 1) : place + 1]
