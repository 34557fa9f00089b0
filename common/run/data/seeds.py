"""The seeds of a run. They keep what the script has made equal, different or constant.

docs/internals/exactness.md has the rules.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from common.checkpoint.record import Record
from common.frameworks.generic import in_use
from common.report import log
from common.run.data.batches import derive_seed
from common.run.machine import process
from common.run.machine.ranks import Group

OfRank = Callable[[int], int]  # makes a seed for a rank

# The seed for a Run that finds the generators just as an earlier one left them, by their digest.
_next_seeds: dict[str, int] = {}


class Seeds:
    """`stored` goes into each checkpoint, and is empty in a run that an earlier release began.

    All ranks make this together, before the run has seeded anything.
    """

    def __init__(
        self, stored: dict[str, Any], seed: int, group: Group, mark_inexact: Callable[[str, str], None]
    ) -> None:
        self.stored, self.group, self.mark_inexact = stored, group, mark_inexact
        self.seed: int = stored["seed"] if stored.get("setting") == seed else seed
        self.is_earlier = "seed" not in stored
        self.script_seed = in_use.given_seed()
        self._put_globals_back = in_use.way_back_to_globals()
        # For each of the data's generators, by its id: the digest of its first state, and a call that restores that.
        self.first_states: dict[int, tuple[str, Callable[[], None]]] = {}
        self.first_pass: dict[str, Any] = {}  # how each part of the data began this job's first pass
        self._said: set[str] = set()
        if not self.is_earlier and len(stored.get("peers", {}).get("python", ())) != group.size:
            self._compare_ranks()
        peers = stored.get("peers", {})
        # For each global generator, the first rank on which the script left it in the same state as here.
        self._peer: dict[str, int] = {name: ranks[group.rank] for name, ranks in peers.items()}

    @classmethod
    def of_run(cls, record: Record, setting: int, is_own: bool, group: Group, made_again: list[str]) -> Seeds:
        """`made_again` is what the last job found out about the data after its checkpoint."""
        position = record.position
        if position.is_at_start and not record.finished:
            position.seeding = cls.of_new_run(setting, is_own, group)
            if not is_own and position.seeding["script"] is not None:
                seed = _next_seeds.get(_digest_of_generators(), position.seeding["seed"])
                position.seeding["seed"] = group.share(seed)
        elif made_again:
            position.seeding["made_again"] = made_again
        return cls(position.seeding, setting, group, record.mark_inexact)

    @staticmethod
    def of_new_run(setting: int, is_own: bool, group: Group) -> dict[str, Any]:
        """What to store. Unless the run has a seed of its own, it follows the script's."""
        given = group.share(in_use.given_seed())
        seed = setting if is_own or given is None else given
        return {"seed": seed, "setting": setting, "is_own": is_own, "script": given}

    def close(self) -> None:
        """What follows a run finds the generators as the script left them, however many steps this job took."""
        self._put_globals_back()
        for _, put_back in self.first_states.values():
            put_back()

    def move_on(self) -> None:
        """After `close`, the generators move by one number, as training would move them, so that trials differ."""
        if process.is_script():
            np.random.random()
            if torch := sys.modules.get("torch"):
                torch.rand((), device="cpu")
            _next_seeds[_digest_of_generators()] = derive_seed(self.seed, "next run") % 2**31

    def bases(self, part: str, given: list[str]) -> list[int]:
        """What to make each generator's seeds from. `given` stands for the script's seed of each, or is empty.

        The first ones are stored, since a script may take its seeds from the clock.
        """
        stored = self.stored.get("given", {})
        if part not in stored and not self.is_earlier:
            stored = self.stored["given"] = {**stored, part: self.group.share(given)}
        first = [*stored.get(part, ()), *[""] * len(given)][: len(given)]
        own = self.seed if self.stored.get("is_own") else 0
        return [derive_seed(own, each) if each else self.seed for each in first]

    def apart(self) -> Seeds:
        """For data that the script makes differ between the ranks in another way."""
        other = copy.copy(self)
        other._peer = {}
        return other

    def peer_of(self, generator: str) -> int:
        return self._peer.get(generator, self.group.rank)

    def for_rank(self, seed_of: OfRank) -> dict[str, int]:
        """A seed for each global generator, for a batch or a step."""
        ranks = {name: self.peer_of(name) for name in in_use.GLOBAL_GENERATORS}
        seeds = {rank: seed_of(rank) for rank in set(ranks.values())}
        return {name: seeds[rank] for name, rank in ranks.items()}

    def shared(self, seed: int) -> dict[str, int]:
        """For a shuffle, which the ranks share unless the script has given them different seeds."""
        is_apart = self.stored.get("is_seeded_by_rank")
        return self.for_rank(lambda rank: derive_seed(seed, "rank", rank) if rank and is_apart else seed)

    @property
    def are_ranks_settled(self) -> bool:
        """Whether the seeds of a shuffle are already as alike or as different as those of a batch must be."""
        return bool(self.stored.get("is_seeded_by_rank")) or not any(self._peer.values())

    def is_made_again(self, part: str, pass_number: int, is_so: bool | None) -> bool:
        """Whether the script sets this part of the data back for each pass. A job's first pass cannot tell."""
        known = self.stored.get("made_again", [])
        if is_so is None:
            return self.group.share(part in known)  # rank 0 also knows what the last job found
        if is_so and part not in known and pass_number > 1:
            self.mark_inexact(f"the script sets {part} back in each epoch, which an earlier epoch missed", "")
        self.stored["made_again"] = sorted({*known, part} if is_so else {*known} - {part})
        return is_so

    def correct(self, fault: str) -> None:
        """A run that an earlier release began goes on without this fault."""
        corrected = self.stored.get("corrected", [])
        if self.is_earlier and fault not in corrected:
            self.stored["corrected"] = [*corrected, fault]
            self.mark_inexact(f"an earlier release {fault}", "That is corrected now, but train the run again")

    def cannot_repeat(self, reason: str) -> None:
        """The data keeps its meaning, at the cost of an exact resume."""
        if reason not in self._said:
            self._said.add(reason)
            log.warning(f"a resume of this run will not be exact: {reason}.")
            if reason in self.stored.get("unrepeatable", ()) or self.is_earlier:
                self.mark_inexact(reason, "")
            self.stored["unrepeatable"] = sorted({*self.stored.get("unrepeatable", ()), reason})

    def _compare_ranks(self) -> None:
        states = zip(in_use.GLOBAL_GENERATORS, in_use.global_states())
        self.stored["peers"] = {name: self._peers(state) for name, state in states if state is not None}
        self.stored["is_seeded_by_rank"] = any(self._peers(self.script_seed))

    def _peers(self, value: Any) -> list[int]:
        """For each rank, the first one that has the same value."""
        digests = self.group.gather([int(in_use.digest_of(value)[:12], 16)])[:, 0].tolist()
        return [digests.index(digest) for digest in digests]


def _digest_of_generators() -> str:
    _, of_numpy, of_torch = in_use.global_states()  # libraries draw from Python's at any time
    return in_use.digest_of([in_use.given_seed(), of_numpy, of_torch])
