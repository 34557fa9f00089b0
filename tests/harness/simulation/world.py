"""Stores in memory, and a scheduler that may pause, kill or delay a job at each store operation."""

import hashlib
import itertools
import threading
from contextlib import contextmanager
from pathlib import Path

from common.checkpoint.claims import claim_generations
from common.errors import StoreError
from common.storage import Entry, FolderStore

MAX_TURNS = 20_000


class Killed(BaseException):
    """SIGKILL. After it, each further operation of the job raises it again, so no clean-up runs."""


class Disk:
    def __init__(self, world, name):
        self.world, self.name, self.files = world, name, {}
        self.links = {}  # the path that a key stands for
        world.disks[name] = self

    def change(self, key, content):
        """Write a file, or delete it if the content is None."""
        self.links.pop(key, None)
        if content is None:
            self.files.pop(key, None)
        else:
            self.files[key] = content, Entry(len(content), str(next(self.world.stamps)), self.world.now)


class MemoryStore(FolderStore):
    """One job's view of a disk, or of the destination. With no job, it is the checker's view."""

    def __init__(self, disk, job=None):
        super().__init__(Path("/", disk.name))
        self.disk, self.job, self.world = disk, job, disk.world

    def list(self, folder="", skip=None):
        self._turn()
        prefix = f"{folder}/" if folder else ""
        linked = dict.fromkeys(self.disk.links, (None, None))
        return {
            key: entry for key, (_, entry) in (self.disk.files | linked).items() if key.startswith(prefix)
        }

    def stat(self, key):
        self._turn()
        disk, key = self.world.resolve(self.root / key)
        return disk.files.get(key, (None, None))[1]

    def read(self, key):
        self._turn()
        return self.world.read_path(self.root / key)

    def now(self, folder):
        self._turn()
        return self.world.now

    def digest(self, key):
        return hashlib.sha256(self.read(key)).hexdigest()

    def get(self, key, target):
        self.world.write_path(target, self.read(key))

    def fetch(self, key, target):
        self.world.write_path(target, content := self.read(key))
        return hashlib.sha256(content).hexdigest()

    def link(self, source, key):
        self.disk.links[key] = source

    def put(self, source, key):
        self.write(key, self.world.read_path(source))

    def write(self, key, content):
        self._turn()
        self.before_change()
        self._turn()  # the gap between the check and the write
        if self.disk is self.world.destination:
            self.world.change_destination(self.job, key, content)
        else:
            self.disk.change(key, content)

    def delete(self, key):
        self.write(key, None)

    @contextmanager
    def new_folder(self, key):
        yield self.root / key

    def flush(self, key):
        pass

    def _turn(self):
        if self.job:
            self.world.turn(self.job, is_remote=self.disk is self.world.destination)


class World:
    """Each job has a thread, and only one runs at a time, so a seed always gives the same schedule."""

    def __init__(self, chance, after_change):
        self.chance, self.after_change = chance, after_change
        self.disks, self.stamps = {}, itertools.count()
        self.destination = Disk(self, "destination")
        self.now, self.turns = 1e9, 0
        self.trace, self.failure = [], None
        self.waiting, self.running = [], []  # jobs
        self.delayed = []  # writes on their way: the job, the key and the content
        self.has_delayed_write = self.is_manifest_hasty = False
        self.ranks = chance.choice([[0], [2], [0, 2, 3]])  # how many shards a job may have
        self.rates = {}  # the chance of each kind of event
        self._ended = threading.Semaphore(0)

    def resolve(self, path):
        _, name, key = str(path).split("/", 2)
        disk = self.disks[name]
        return self.resolve(disk.links[key]) if key in disk.links else (disk, key)

    def read_path(self, path):
        disk, key = self.resolve(path)
        if key not in disk.files:
            raise StoreError(f"cannot read {path}")
        return disk.files[key][0]

    def own_time(self):
        """By the clock of the job that is running."""
        return self.now + getattr(threading.current_thread(), "clock_error", 0)

    def write_path(self, path, content):
        _, disk, key = str(path).split("/", 2)
        self.disks[disk].change(key, content)

    def note(self, job, text):
        self.trace.append(f"{job.name}: {text}")

    def run(self, jobs):
        """Run the jobs to their ends, and let each delayed write land."""
        self.waiting = list(jobs)
        self._next_job().baton.release()
        self._ended.acquire()
        while self.delayed and not self.failure:
            self._land_one()
        if self.failure:
            raise self.failure

    def turn(self, job, is_remote):
        if job.is_killed or self.failure:
            raise Killed
        self.turns += 1
        assert self.turns < MAX_TURNS, "the jobs never end"
        if self.happens("kill"):
            self.kill(job)
        if not is_remote:
            return  # other jobs cannot see this disk, so a pause here equals one at the next request
        if self.delayed and self.chance.random() < 0.02:
            self._land_one()
        if self.happens("freeze"):
            self.note(job, "frozen")
            job.frozen_until = self.turns + self.chance.choice([30, 200, MAX_TURNS])
            self.now += self.chance.choice([1, 1000])
        wants_start = self.waiting and self.happens("start")
        if wants_start or job.frozen_until > self.turns or self.happens("switch"):
            other = self._next_job(wants_start)
            if other is not job:
                other.baton.release()
                job.baton.acquire()
        if self.happens("outage"):
            self.note(job, "cannot reach the destination")
            job.failing_requests, job.had_outage = self.chance.choice([1, 3, 100]), True
        if job.failing_requests:
            job.failing_requests -= 1
            raise StoreError("the destination is unreachable")

    def change_destination(self, job, key, content):
        if self.happens("delay"):  # the request timed out, and lands after its retry or after a kill
            self.delayed.append((job, key, content))
            self.has_delayed_write = True
            if self.chance.random() < 0.5:
                self.kill(job)
        if max(claim_generations(self.destination.files).values(), default=0) > job.generation:
            job.has_written_late = True
        self._change(job, key, content)

    def _change(self, job, key, content):
        self.note(job, f"{'deletes' if content is None else 'writes'} {key}")
        self.destination.change(key, content)
        self.after_change(job, key)

    def _land_one(self):
        job, key, content = self.delayed.pop(self.chance.randrange(len(self.delayed)))
        self.note(job, "a delayed request lands")
        self._change(job, key, content)

    def happens(self, event):
        return self.chance.random() < self.rates.get(event, 0)

    def kill(self, job):
        self.note(job, "killed")
        job.is_killed = True
        raise Killed

    def _next_job(self, wants_start=False):
        awake = [job for job in self.running if job.frozen_until <= self.turns]
        if self.waiting and (wants_start or not awake):
            job = self.waiting.pop(0)
            self.running.append(job)
            threading.Thread(target=self._live, args=(job,), daemon=True).start()
            return job
        job = self.chance.choice(awake or self.running)
        job.frozen_until = 0
        return job

    def _live(self, job):
        job.baton.acquire()
        threading.current_thread().clock_error = job.clock_error
        try:
            job.main()
        except Killed:
            pass
        except Exception as error:
            self.failure = self.failure or error
        self.running.remove(job)
        if self.running or self.waiting:
            self._next_job().baton.release()
        else:
            self._ended.release()
