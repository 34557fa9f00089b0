"""One schedule for each seed, and the invariants that must hold in all of them."""

import json
import logging
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from common.checkpoint import claims, manager, newest, shards
from common.checkpoint.stored import StoredRun
from common.report import log
from common.run.start import takeover
from tests.harness.simulation.job import SCORES, STEPS_AN_EPOCH, Command, Job
from tests.harness.simulation.world import MemoryStore, World

PLAIN = Command()
OTHER_COMMANDS = {
    "one command": PLAIN,
    "two commands": Command(lr=0.02),
    "overwrite": Command(lr=0.02, overwrite=True),
    "train further": Command(ckpt_load_name="checkpoint"),
    "rollback": Command(lr=0.02, ckpt_load_name="checkpoint", resume_from="2"),
    "fork": Command(lr=0.02, ckpt_load_name="checkpoint", ckpt_save_name="fork", resume_from="2"),
}
RATES = {
    "switch": (0, 0.02, 0.3),
    "start": (0, 0.005, 0.05, 0.5),
    "freeze": (0, 0.003, 0.02),
    "kill": (0, 0.001, 0.004),
    "outage": (0, 0, 0.005),
    "disconnect": (0, 0, 0.4),
    "delay": (0, 0, 0.05),
    "wrong clock": (0, 0.7),
    "rank dies": (0, 0.03),
}


class ViolationError(Exception):
    """An invariant does not hold. `job` made the change that broke it, if one did."""

    def __init__(self, invariant, schedule, job=None):
        super().__init__("\n".join([*schedule.world.trace, f"seed {schedule.seed}: {invariant}"]))
        self.invariant = invariant
        # The only job that was running had come back on an old disk, and undid a finished run.
        is_alone = schedule.world.running == [job]
        self.is_old_disk_case = is_alone and job.is_on_old_disk and "stay finished" in invariant


class Schedule:
    def __init__(self, seed, events):
        self.events = events
        self.seed, self.chance = seed, random.Random(seed)
        self.world = World(self.chance, self._after_change)
        self.scenario = self.chance.choice(["one command", "one command", *OTHER_COMMANDS])
        self.keep_last = self.chance.choice([1, 2])
        self.other = OTHER_COMMANDS[self.scenario]
        self.keep_every = 1 if self.other.resume_from else self.chance.choice([0, 0, 1])
        self.name = self.other.ckpt_save_name  # of the run that the invariants are about
        self.view = StoredRun(MemoryStore(self.world.destination), self.name)
        self.source = None  # the files of the run that is forked
        self.has_had_checkpoint = False
        self.finished_by = None  # the command of the last job that reported a finished run
        self.reported = set()  # the checkpoints that jobs ended on, with status 0
        self.jobs = []

    def run(self):
        chance, world, other = self.chance, self.world, self.other
        if other.ckpt_load_name or (self.scenario == "overwrite" and chance.random() < 0.5):
            world.run([self._job(PLAIN, is_gentle=True)])
        commands = [PLAIN, other]
        if self.scenario == "fork":
            commands, self.source, self.finished_by = [other], self._files_of_source(), None
        world.rates = {event: chance.choice(RATES[event]) for event in self.events}
        world.run([self._job(chance.choice(commands)) for _ in range(chance.choice([2, 3, 3]))])

        # A late write stays only if the job that made it could not repair it, or never knew of it.
        is_unrepaired = any(job.has_written_late and (job.is_killed or job.had_outage) for job in self.jobs)
        head = self._newest()
        is_unrepaired |= world.has_delayed_write
        if (
            head and not head.record.scores.ranking
        ):  # and a replaced job never deletes, not even its own best weights
            is_unrepaired |= any(job.has_written_late for job in self.jobs)
        if head and head.name in self.reported and not is_unrepaired:
            self._check_results()

        world.rates = {"wrong clock": world.rates.get("wrong clock", 0)}
        world.now += 1000
        for command in commands:
            world.run([last := self._job(command, is_gentle=True)])
            if last.outcome == "finished":
                break
        else:
            raise ViolationError("no command can finish the run", self)
        self._check_results()
        named = {shard for each in self.view.all_complete() for shard in each.record.commit.shards}
        oldest = min(self._newest().record.commit.shards, default="")
        for key in filter(shards.SHARD_KEY.fullmatch, self.view.entries):
            if (shard := key.split("/", 2)[2]) not in named and shard < oldest:
                raise ViolationError("a shard that no manifest names was never deleted", self)
        # Last, the disk of a job that did not end well comes back.
        for job in [job for job in self.jobs if job.outcome not in ("finished", "refused")][:1]:
            world.run([self._job(job.command, is_gentle=True, disk=job.disk)])
            self._check_results()
        if self.source and self.source != self._files_of_source():
            raise ViolationError("a fork changed its source", self)

    def _files_of_source(self):
        return {
            key: file for key, file in self.world.destination.files.items() if not key.startswith(self.name)
        }

    def _job(self, command, **options):
        name = "ABCDEFG"[len(self.jobs)]
        self.jobs.append(
            Job(self.world, name, command, self.keep_last, self.keep_every, self._after_end, **options)
        )
        return self.jobs[-1]

    def _newest(self):
        return next(iter(self.view.scan().all_complete()), None)

    def _after_change(self, job, key):
        if not key.startswith((f"{self.name}/checkpoints/", f"{self.name}/shards/")):
            return
        head = self._newest()
        if self.has_had_checkpoint and not head:
            raise ViolationError("the destination has lost its last complete checkpoint", self, job)
        self.has_had_checkpoint = bool(head)
        for shard in head.record.commit.shards if head else ():
            if shards.key_of(self.name, shard) not in self.world.destination.files:
                raise ViolationError("the newest manifest names a shard that is not there", self, job)
        self._check_still_finished(head, job)

    def _after_end(self, job):
        if job.outcome == "failed" or (job.outcome == "refused" and self.scenario in ("one command", "fork")):
            raise ViolationError("a restart was turned away", self, job)
        if job.is_gentle and "is training" in job.error:
            raise ViolationError("a dead job blocked another command", self, job)
        if job.command.ckpt_save_name != self.name:
            return
        if job.outcome in ("finished", "stopped"):
            self.reported.add(job.manager.newest.name)
        if job.outcome == "finished" and self.finished_by in (None, PLAIN):
            self.finished_by = job.command
            self._check_still_finished(self._newest(), job)

    def _check_still_finished(self, head, job):
        if not self.finished_by:
            return
        command = self._command_of(head)
        is_asked_for = self.finished_by == PLAIN and (command.overwrite or command.ckpt_load_name)
        if not is_asked_for and not (head.record.finished and command == self.finished_by):
            raise ViolationError("a finished run did not stay finished", self, job)

    def _check_results(self):
        """Computed from the command alone, and not by the code under test."""
        head = self._newest()
        command, record = self._command_of(head), head.record
        files = {key: content for key, (content, _) in self.world.destination.files.items()}
        rows = [json.loads(line) for line in files[f"{self.name}/metrics.jsonl"].splitlines()]
        result = json.loads(files[f"{self.name}/result.json"])
        scores = SCORES[: record.epoch]
        best = command.weights_after(STEPS_AN_EPOCH * (scores.index(max(scores)) + 1)) if scores else None
        facts = {
            "last weights": files.get(f"{self.name}.ckpt") == command.weights_after(record.step),
            "best weights": files.get(f"{self.name}/best.ckpt") == best,
            "metrics": [(row["epoch"], row["lr"]) for row in rows]
            == [(epoch + 1, command.lr_of(STEPS_AN_EPOCH * epoch)) for epoch in range(record.epoch)],
            "result": (result["step"], result["status"] == "finished") == (record.step, record.finished),
            "settings": f"lr: {command.lr}\n".encode() in files[f"{self.name}/config.yaml"],
        }
        if wrong := [name for name, is_right in facts.items() if not is_right]:
            raise ViolationError(f"the results do not belong to one run: {wrong}", self)

    def _command_of(self, manifest):
        stored = manifest.record.identity.command
        return Command(
            stored.settings["lr"], stored.overwrite, stored.load_name, self.name, stored.resume_from
        )


@contextmanager
def without_protection():
    """As before there were owners: no claim counts, and the highest sequence is the newest."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(takeover, "_highest_generation", lambda found: 0))
        stack.enter_context(patch.object(claims.Claim, "take", lambda claim: claim.write() or True))
        stack.enter_context(patch.object(claims.Claim, "check", lambda claim: None))
        stack.enter_context(patch.object(newest, "_candidates", lambda found: found.checkpoints))
        yield


def simulate(seed, events=tuple(RATES), is_manifest_hasty=False):
    """Run one schedule. Raises ViolationError, or returns counts of what happened in it."""
    schedule = Schedule(seed, events)
    chance, world = schedule.chance, schedule.world
    world.is_manifest_hasty = is_manifest_hasty  # it does not wait for one of the shards
    clock = SimpleNamespace(time=world.own_time, strftime=time.strftime, localtime=time.localtime)
    level = log.level
    with ExitStack() as stack:
        stack.enter_context(patch("secrets.token_hex", lambda size: chance.randbytes(size).hex()))
        for module in (claims, manager):
            stack.enter_context(patch.object(module, "time", clock))
        stack.enter_context(patch.object(newest, "in_parallel", map))  # a job has only one baton
        stack.enter_context(patch.object(takeover, "time", SimpleNamespace(sleep=lambda seconds: None)))
        stack.enter_context(patch.object(takeover, "process_space", lambda: "another machine"))
        stack.callback(log.setLevel, level)
        log.setLevel(logging.CRITICAL)
        schedule.run()
    counts = Counter(job.outcome for job in schedule.jobs if not job.is_gentle)
    counts["on an old disk"] = sum(job.is_on_old_disk for job in schedule.jobs)
    counts["with a wrong clock"] = sum(bool(job.clock_error) for job in schedule.jobs)
    counts[schedule.scenario] = 1
    counts["with several ranks"] = sum(job.ranks > 1 for job in schedule.jobs)
    counts["lost a rank"] = sum(line.endswith("a rank") for line in world.trace)
    counts["frozen"] = sum(line.endswith("frozen") for line in world.trace)
    counts["delayed writes"] = sum(line.endswith("lands") for line in world.trace)
    counts["store operations"] = world.turns
    return counts
