"""A training job with a toy model. It makes the calls that Run and Saver make, one at a time."""

import threading
from dataclasses import dataclass
from pathlib import Path

from common.checkpoint import shards
from common.checkpoint.claims import Claim, Status
from common.checkpoint.manifest import facts_of
from common.errors import JobError, ReplacedError, StoreError, UserError
from common.run.progress.best_epoch import BestEpoch
from common.run.start.inherited import inherited_settings
from common.run.start.lookup import Lookup
from common.run.start.plan import Model, Planner
from common.run.start.script import Script
from common.run.start.takeover import take_over
from common.settings import Settings
from tests.harness.simulation.world import MAX_TURNS, Disk, MemoryStore

MODEL = Model({"w": [1]}, "weights.ckpt", "best.ckpt")
EPOCHS, STEPS_AN_EPOCH = 3, 2
SCORES = (1, 3, 2, 0, 4, 0)  # by epoch, so that the best is often not the last
UPLOAD_TRIES = 5
CLOCK_ERRORS = (-8 * 3600, -180, 180, 8 * 3600)


@dataclass(frozen=True)
class Command:
    lr: float = 0.01
    overwrite: bool = False
    ckpt_load_name: str = ""
    ckpt_save_name: str = "checkpoint"
    resume_from: str = ""

    def weights_after(self, steps):
        """The weights spell out every step that made them."""
        return b"".join(f"step {step} at {self.lr_of(step)};".encode() for step in range(steps))

    def lr_of(self, step):
        """The steps before the one that it goes back to are those of the plain command."""
        return Command.lr if step < int(self.resume_from or 0) else self.lr


class Places:
    is_synced = False
    data = ""

    def __init__(self, cfg, stores):
        self.cfg, self.stores = cfg, stores

    def settle(self, cfg, stored, data=""):
        cfg.inherit(stored, data="data")

    def model_stores(self):
        return []


class Job:
    def __init__(self, world, name, command, keep_last, keep_every, after_end, is_gentle=False, disk=None):
        """A gentle job runs to its end, on the given disk or else an empty one."""
        self.world, self.name, self.command, self.after_end = world, name, command, after_end
        self.keep_last, self.keep_every, self.is_gentle = keep_last, keep_every, is_gentle
        self.baton = threading.Semaphore(0)
        self.disk, self.manager = disk, None
        self.ranks, self.saves = world.chance.choice(world.ranks), 0  # those that have a shard
        self.generation = self.frozen_until = self.failing_requests = 0
        self.is_killed = self.had_outage = self.has_written_late = self.is_on_old_disk = False
        self.outcome, self.error = "killed", ""
        self.clock_error = world.chance.choice(CLOCK_ERRORS) if world.happens("wrong clock") else 0

    def main(self):
        world = self.world
        in_use = [job.disk for job in world.running]
        old = [disk for disk in world.disks.values() if disk.name.startswith("disk") and disk not in in_use]
        if old and not self.is_gentle and world.chance.random() < 0.6:
            self.disk = world.chance.choice(old)
        self.is_on_old_disk = bool(self.disk)
        self.disk = self.disk or Disk(world, f"disk-{self.name}")
        world.note(self, f"starts on {self.disk.name}: {self.command}")
        try:
            self.outcome = self._train()
        except JobError as error:
            kinds = {ReplacedError: "replaced", StoreError: "cut off", UserError: "refused"}
            self.outcome = kinds.get(type(error), "failed")
            self.error = str(error)
            world.note(self, self.error)
        world.note(self, self.outcome)
        self.after_end(self)

    def _train(self):
        world, chance = self.world, self.world.chance
        kept = {"keep_last": self.keep_last, "keep_every_epochs": self.keep_every}
        cfg = Settings(epoch_size=EPOCHS, **kept, **vars(self.command))
        places = Places(cfg, [MemoryStore(self.disk, self), MemoryStore(world.destination, self)])
        downloads = MemoryStore(Disk(world, f"scratch-{self.name}"), self)
        lookup = Lookup(places, Script(Path("simulated.py")), downloads, BestEpoch("", None))
        planner = Planner(lookup, inherited_settings(lookup))
        plan, manager = take_over(lookup, lambda: planner.for_training("data", MODEL))
        self.manager, self.generation = manager, manager.claim.status.generation
        record, position = plan.record, plan.record.position
        self.carried = plan.carried
        manager.publish_locally(is_ending=False)
        self._upload(tries=1)
        # As late as a job reads them, which is at its first batch.
        weights = world.read_path(plan.source.path / MODEL.weights_file) if plan.source else b""
        manager.forget_restored(self.carried.values())
        self._read_shards(plan, weights)

        if world.happens("disconnect"):
            world.note(self, "loses the destination for good")
            self.failing_requests, self.had_outage = MAX_TURNS, True
        saves_each_step = chance.random() < 0.5
        lag = chance.choice([0, 0, 0.5, 1])  # how often training runs ahead of an upload
        stop_at = 0 if self.is_gentle else record.step + chance.choice([1, 3, 5, 100, 100, 100])
        while not record.finished:
            weights += f"step {record.step} at {cfg.lr};".encode()
            position.step += 1
            position.sample = record.step % STEPS_AN_EPOCH
            is_epoch_end = not position.sample
            if is_epoch_end:
                position.epoch += 1
                record.scores.add_epoch(record.step, {"lr": cfg.lr}, self.keep_every)
                record.scores.rank_epoch(SCORES[record.epoch - 1], MODEL.weights_file)
                position.finished = record.epoch == record.last_epoch
            if is_epoch_end or saves_each_step or record.step == stop_at:
                self._commit(record, weights)
                if chance.random() >= lag:
                    self._upload(tries=1)
            if record.step == stop_at:
                manager.is_hurried = chance.random() < 0.5
                break

        manager.publish_locally(is_ending=True)
        if not self._upload(UPLOAD_TRIES):
            return "cut off"
        manager.claim.check()
        if manager.claim.is_taken:
            manager.claim.status.state = "finished" if record.finished else "stopped"
            manager.claim.write()
        return "finished" if record.finished else "stopped"

    def _commit(self, record, weights):
        def write(folder):
            self.world.write_path(folder / MODEL.weights_file, weights)
            for file, source in self.carried.items():
                self.world.write_path(folder / file, self.world.read_path(source))

        frozen, self.saves = record.frozen(), self.saves + 1
        folders = [f"{shards.set_name(self.generation, self.saves)}/{rank}" for rank in range(self.ranks)]
        self.world.chance.shuffle(folders)
        late = folders[:1] if self.world.is_manifest_hasty else []
        frozen.commit.shards = {f"{folder}/other/piece": facts_of(weights) for folder in late}
        for folder in folders[len(late) :]:
            frozen.commit.shards |= self._send_shard(folder, weights)
        self.manager.commit(frozen, write)
        self.carried = {}
        for folder in late:
            self._upload(tries=1)
            self._send_shard(folder, weights)

    def _send_shard(self, folder, weights):
        """As one rank does, from a disk of its own."""
        if self.world.happens("rank dies"):
            self.world.note(self, "loses a rank")
            self.world.kill(self)
        outbox, name = MemoryStore(Disk(self.world, f"outbox-{self.name}"), self), self.command.ckpt_save_name
        outbox.disk.change(f"{folder}/other/piece", weights)
        destination = MemoryStore(self.world.destination, self)
        guarded = destination.guarded(Claim(destination, name, Status(self.generation)).check)
        return shards.put_all(outbox, guarded, name, folder)

    def _read_shards(self, plan, weights):
        _, name, wanted = plan.shards or ("", "", {})
        for shard in wanted:  # only a later owner may have deleted one, and then this job is cut off
            assert MemoryStore(self.world.destination, self).read(shards.key_of(name, shard)) == weights

    def _upload(self, tries):
        for _ in range(tries):
            try:
                self.manager.upload(send_outputs=lambda: None, has_newer=lambda: False)
                return True
            except StoreError:
                continue
        return False
