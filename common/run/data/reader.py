"""Read a user's own loader, and keep the position in it that a checkpoint stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from common.errors import UserError
from common.frameworks.generic import plain
from common.frameworks.generic.in_use import digest_of
from common.run.data.sources import Source


class Reader:
    """`stored` is a `position` to start from. `on_skip` is called for each batch that is read only to skip it."""

    def __init__(
        self,
        source: Source,
        stored: dict[str, Any],
        on_skip: Callable[[], None],
        mark_inexact: Callable[[str, str], None],
    ) -> None:
        self.source, self.on_skip, self.mark_inexact = source, on_skip, mark_inexact
        self.pass_number: int = stored.get("pass", 0)
        self.index: int = stored.get("batch", 0)  # of the next batch in this pass
        self.is_exhausted: bool = stored.get("is_exhausted", False)
        self._first_batch: str = stored.get("first_batch", "")  # its digest, to check a fast-forward
        self._batches: Iterator[Any] | None = None
        self._is_restored = source.has_state and len(stored.get("states", ())) > source.rank
        self._first_state = None
        self._was_cut_short: bool = stored.get("was_cut_short", False)  # an earlier pass
        workers = stored.get("workers", source.deciding_workers)
        if workers != source.deciding_workers:
            mark_inexact(f"the stream had {workers} workers, and now has {source.deciding_workers}", "")
        size = stored.get("samples_per_batch", source.samples_per_batch)
        if source.can_seek and size != source.samples_per_batch:
            self.index, self._first_batch = self.index * size // source.samples_per_batch, ""
        if self._is_restored:
            self._first_state = plain.to_json(self.own_state())
            self._load(stored["states"][source.rank])

    def position(self) -> dict[str, Any]:
        return {
            "pass": self.pass_number,
            "batch": self.index,
            "is_exhausted": self.is_exhausted,
            "was_cut_short": self._was_cut_short,
            "first_batch": self._first_batch,
            "workers": self.source.deciding_workers,
            "samples_per_batch": self.source.samples_per_batch,
        }

    def own_state(self) -> Any:
        return self.source.loader.state_dict()

    def begin_pass(self, number: int) -> None:
        self._was_cut_short |= bool(self.index and not self.is_exhausted)
        self.pass_number, self.index, self.is_exhausted = number, 0, False
        self._batches, self._first_batch = None, ""

    def rest_of_pass(self) -> Iterator[Any]:
        if self.is_exhausted:
            return
        if self._batches is None:
            self._batches = self._open()
        for batch in self._batches:
            if self.source.can_seek:
                self._check_first_batch(self.source.order_digest)
            elif not self.index:
                self._first_batch = digest_of(batch)
            self.index += 1
            yield batch
        if not self.index and self._first_state:
            # The stored state was that of a used-up loader, and the script makes a new one for each epoch.
            self._load(self._first_state)
            self._first_state = self._batches = None
            yield from self.rest_of_pass()
        self.is_exhausted = True

    def endless(self) -> Iterator[Any]:
        """Pass after pass, for a run that is counted in steps."""
        while True:
            yield from self.rest_of_pass()
            if not self.index:
                raise UserError(
                    "the loader gives no more batches. If it is an iterator, which can be read only once, "
                    "give run.iterate the function that makes it."
                )
            self.begin_pass(self.pass_number + 1)

    def _open(self) -> Iterator[Any]:
        if self._is_restored:
            return self.source.batches(self.pass_number, self.index)
        if self._was_cut_short and self.source.is_continuous and not self.source.length():
            self.source.passes_begun = self.pass_number  # the earlier passes may have no end
            self.source.seeds.cannot_repeat(
                "the loop leaves a stream whose workers persist: give run.iterate steps=..."
            )
        return self.source.batches_after(self.pass_number, self.index, self._skip)

    def _skip(self, number: int, batch: Any) -> None:
        if number == 0:
            self._check_first_batch(digest_of(batch))
        self.on_skip()

    def _check_first_batch(self, digest: str) -> None:
        if self._first_batch not in ("", digest):
            self.mark_inexact(
                "the loader's first batch is not the one from before the restart",
                "It may use a random generator of its own, or keep state from earlier epochs",
            )
        self._first_batch = digest

    def _load(self, state: Any) -> None:
        self.source.loader.load_state_dict(plain.from_json(state, self.own_state()))
