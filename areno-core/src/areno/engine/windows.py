"""Allocation of the sliding-window layers' smaller KV cache. No tensors are held here.

A page gets a place in that cache when some request's window covers the page. Once released, it
keeps the place until another page needs one.
"""

from collections import Counter
from collections.abc import Sequence

from areno.engine.pages import Match, Page


class WindowPool:
    def __init__(self, tokens: int, capacity: int, page_size: int) -> None:
        """Makes a pool of `capacity` pages, which must fit the windows of all running requests."""
        self.tokens, self.capacity, self._page_size = tokens, capacity, page_size
        self.forget()

    def forget(self) -> None:
        self._places: dict[Page, int] = {}
        self._holders: Counter[Page] = Counter()
        self._idle: dict[Page, None] = {}  # least recently released first

    def first_page(self, position: int) -> int:
        """Returns the index of the first page that the token at `position` attends to."""
        return max(0, position + 1 - self.tokens) // self._page_size

    def usable(self, match: Match) -> int:
        """Returns the length of the longest prefix of `match` whose window is still cached."""
        pages = [*match.pages, *filter(None, [match.partial])]
        length = match.length
        while length and (
            gone := [
                i
                for i in range(self.first_page(length), -(-length // self._page_size))
                if pages[i] not in self._places
            ]
        ):
            length = gone[0] * self._page_size
        return length

    def place(self, page: Page) -> int:
        return self._places[page]

    def hold(self, pages: Sequence[Page]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        for page in (page for page in pages if page not in self._places):
            if len(self._places) < self.capacity:
                self._places[page] = len(self._places)
            else:
                del self._idle[victim := next(iter(self._idle))]
                self._places[page] = self._places.pop(victim)

    def release(self, pages: Sequence[Page]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._idle[page] = None
