"""Several jobs on one run, in seeded schedules. benchmarks/simulation.py runs many more."""

from collections import Counter

import pytest

from tests.harness.simulation.schedule import ViolationError, simulate, without_protection

SCHEDULES = 300


def test_the_invariants_hold():
    counts = sum(map(simulate, range(SCHEDULES)), Counter())
    events = ("killed", "frozen", "replaced", "refused", "cut off", "on an old disk", "delayed writes")
    events += ("rollback", "fork", "with a wrong clock", "with several ranks", "lost a rank")
    assert all(counts[event] > 10 for event in events), counts


def test_a_seed_gives_one_schedule():
    assert [simulate(seed) for seed in range(20)] == [simulate(seed) for seed in range(20)]


def test_without_the_protection_an_old_disk_undoes_a_finished_run():
    with without_protection():
        for seed in range(10 * SCHEDULES):
            try:
                simulate(seed, events=["disconnect"])  # so that no two jobs run at once
            except ViolationError as error:
                if error.is_old_disk_case:
                    return
    pytest.fail("no schedule found the fault")


def test_a_manifest_that_does_not_wait_for_the_shards_is_found_out():
    with pytest.raises(ViolationError, match="names a shard that is not there"):
        for seed in range(SCHEDULES):
            simulate(seed, is_manifest_hasty=True)
