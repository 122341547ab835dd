"""This module allocates the pages of the KV cache and finds cached prefixes. It has no tensors.

Pages form a tree: each follows the page that holds the tokens before its own. A path from the
root therefore spells a prefix, and finding a cached prefix is a walk down the tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from areno.batch.tokens import shared_length


@dataclass(eq=False)
class Page:
    index: int
    parent: "Page | None"
    tokens: list[int] = field(default_factory=list)
    # This many of `tokens` have their state in the cache. The rest are in the current plan.
    written: int = 0
    holders: int = 0
    children: dict["Page", None] = field(default_factory=dict)


@dataclass(frozen=True)
class Match:
    """A `Match` is a cached prefix: whole pages to share, then the start of a page to copy."""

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
        self.forget()

    @property
    def available(self) -> int:
        return self.capacity - self.held

    def forget(self) -> None:
        """Drops every cached prefix."""
        assert self.held == 0
        self._root = Page(-1, None)
        self._used = 0
        # No request holds these pages. The least recently released is first. A request holds a
        # whole path and releases it from the end, so a page always comes before its parent.
        self._idle: dict[Page, None] = {}

    def match(self, tokens: Sequence[int]) -> Match:
        pages: list[Page] = []
        while True:
            wanted = tokens[len(pages) * self.page_size : (len(pages) + 1) * self.page_size]
            children = (pages[-1] if pages else self._root).children
            shared = {child: shared_length(child.tokens, wanted) for child in children}
            best = max(shared, key=lambda page: (shared[page], page.written), default=None)
            if best is None or shared[best] == 0:
                return Match(pages, None, 0)
            if shared[best] < self.page_size:
                return Match(pages, best, shared[best])
            pages.append(best)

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

    def extend(self, pages: list[Page]) -> Page:
        """Appends an empty page to a held path, evicting a cached one if none is unused."""
        if self._used < self.capacity:
            index = self._used
            self._used += 1
        else:
            victim = next(iter(self._idle))
            assert victim.parent is not None and not victim.children
            del self._idle[victim], victim.parent.children[victim]
            index = victim.index
        parent = pages[-1] if pages else self._root
        page = Page(index, parent)
        parent.children[page] = None
        self.hold([page])
        pages.append(page)
        return page
