"""One look at every data file before training, which collects all problems instead of stopping at the first."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from common import files
from common.errors import UserError
from common.report import Progress, log
from common.settings import Settings
from common.tasks import images

T = TypeVar("T")
Remember = Callable[[Sequence[Path], object, Callable[[], Any]], Any]  # see Run.remember

PROBLEMS_SHOWN = 10
LEFT_OUT_SHOWN = 200
THREADS = 4
CHUNK = 64  # files between two updates of the progress
IMAGE_FAULTS = {
    "is_dark": "has 16-bit or float values, and would be read as almost black: save it with 8 bits, "
    "or give --pixel_range LOW,HIGH if this script has that flag.",
    "is_faint": "is mostly half transparent, and would fade to white. If its last band is infrared, save it "
    "without that band, or as TIFF. If it is transparency, give --strict_data false.",
}


class Scan:
    """A problem stops the job, unless --skip_bad leaves its item out. --mode check lists every one."""

    def __init__(self, cfg: Settings | None = None, remember: Remember | None = None) -> None:
        cfg = cfg or Settings()
        self.mode, self.skip_bad = cfg.mode, cfg.skip_bad
        self.encoding, self.is_strict = cfg.text_encoding, cfg.strict_data
        self._has_range = bool(getattr(cfg, "pixel_range", ()))  # only some scripts have it
        self._run_names = {cfg.ckpt_save_name, cfg.ckpt_load_name, Settings.ckpt_save_name} - {""}
        self._remember = remember
        self._unreported: list[str] = []
        self._problem_count = 0
        self._warned_faults: set[str] = set()

    def data_files(self, folder: Path) -> list[Path]:
        """The files under a folder, without the runs and pictures that our own jobs have written there."""
        paths = list(files.visible_files(folder, self._dead_link if self.is_strict else None))
        manifests = (path for path in paths if path.name == "manifest.json")
        runs = {path.parents[2] for path in manifests if path.parent.parent.name == "checkpoints"} - {folder}
        run_names = self._run_names | {run.name for run in runs}
        sheets = {f"{name}-check{suffix}" for name in run_names for suffix in (".jpg", ".png")}
        # As text, since a restart waits for this, and Path.parent is slow.
        run_prefixes = tuple(f"{run}{os.sep}" for run in runs)
        folder_length = len(os.path.join(*folder.parts, ""))

        def is_result(text: str) -> bool:
            is_prediction = f"-predictions{os.sep}" in text[folder_length:]
            return is_prediction or text.startswith(run_prefixes)

        return [path for path in paths if path.name not in sheets and not is_result(str(path))]

    def problem(self, text: str) -> None:
        """The caller leaves the item out, and goes on."""
        self._unreported.append(text)

    def doubt(self, text: str) -> None:
        """The data's meaning is unclear, so refuse it. Without --strict_data, the caller takes the likeliest."""
        if self.is_strict:
            raise UserError(text)
        log.warning(f"this run goes on, since --strict_data is off, but {text}")

    def refuses_image(self, path: Path, facts: dict[str, Any], has_range: bool = False) -> bool:
        """Note the problem if the network could hardly see this image. `facts` are `images.inspect`'s."""
        fault = next(filter(facts.get, IMAGE_FAULTS), "")
        if not fault or (has_range and facts["is_deep"]):
            return False
        if self.is_strict:
            self.problem(f"{path} {IMAGE_FAULTS[fault]}")
        elif fault not in self._warned_faults:
            self._warned_faults.add(fault)
            self.doubt(f"{path} {IMAGE_FAULTS[fault]}")
        return self.is_strict

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.problem(str(error))

    def examine(
        self, items: Sequence[T], inspect: Callable[[T], Any], paths: Sequence[Path], options: object = ""
    ) -> list[tuple[T, Any]]:
        """Each good item, with the JSON value that `inspect` gives for it. A UserError marks a bad one.

        A restart takes the values from the run, if the files in `paths` and the `options` are the same.
        """
        inspect_all = functools.partial(_inspect_all, items, inspect)
        if self._remember:
            key = [options, len(items), self.encoding, _readers_digest()]
            results = self._remember(paths, key, inspect_all)
        else:
            results = inspect_all()
        good = []
        for item, facts in zip(items, results):
            with self.noting_problems():
                # A bad item is read again, so that its message has this machine's path.
                good.append((item, inspect(item) if facts is None else facts))
        return good

    def readable_images(self, paths: Sequence[Path]) -> list[Path]:
        """The images that decode to their last pixel, and that the network can see."""
        examined = self.examine(paths, images.inspect, paths)
        return [path for path, facts in examined if not self.refuses_image(path, facts, self._has_range)]

    def images_at(self, location: Path) -> dict[str, Path]:
        """One image, or all under a folder, by their names relative to it."""
        if location.is_file():
            return {location.name: location}
        paths = list(filter(images.is_image, self.data_files(location)))
        if not paths:
            raise UserError(
                f"{location} holds no images: give a file or folder of {', '.join(images.SUFFIXES)}."
            )
        return {path.relative_to(location).as_posix(): path for path in paths}

    def images_to_predict(self, location: Path) -> dict[str, Path]:
        """As `images_at`, without the unreadable ones."""
        found = self.images_at(location)
        readable = set(self.readable_images(list(found.values())))
        self.report()
        if not readable:
            raise UserError(f"{location} holds no readable image: check --input.")
        return {name: path for name, path in found.items() if path in readable}

    def report(self) -> None:
        """Refuse the data, or list what is left out. Call it before the good items are used."""
        problems, self._unreported = list(dict.fromkeys(self._unreported)), []
        self._problem_count += len(problems)
        if not problems:
            return
        if self.skip_bad:
            shown = len(problems) if self.mode == "check" else LEFT_OUT_SHOWN
            log.warning(f"leaving out {_count(len(problems), 'bad item')}:{_listed(problems, shown)}")
        elif self.mode == "check":
            log.warning(f"found {_count(len(problems), 'problem')}:{_listed(problems, len(problems))}")
        else:
            raise UserError(_refusal(len(problems)) + _listed(problems, PROBLEMS_SHOWN))

    def conclude(self, sheet: Path) -> None:
        """End --mode check. Its exit status says whether training would start."""
        log.info(f"Look at {sheet}: it shows samples with their labels, as the network will get them.")
        if self._problem_count and not self.skip_bad:
            raise UserError(_refusal(self._problem_count) + " The list is above.")
        log.info("The data is ready for training.")

    def _dead_link(self, path: Path) -> None:
        self.problem(f"{path} is a link to {os.readlink(path)}, which does not exist: repair or remove it.")


def _inspect_all(items: Sequence[T], inspect: Callable[[T], Any]) -> list[Any]:
    def facts_or_none(item: T) -> Any:
        try:
            return inspect(item)
        except UserError:
            return None

    results: list[Any] = []
    with closing(Progress("checking", len(items), "file")) as progress, ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), CHUNK):
            chunk = items[start : start + CHUNK]
            results += pool.map(facts_or_none, chunk)
            progress.advance(len(chunk))
    return results


@functools.cache
def _readers_digest() -> str:
    """After an upgrade or an edit of a reader, what an earlier scan learned may be wrong."""
    shared = Path(__file__).parent
    sources = [*sorted(shared.rglob("*.py")), *sorted((shared.parents[1] / "tasks").rglob("*.py"))]
    return files.digest(b"".join(path.read_bytes() for path in sources))


def _refusal(count: int) -> str:
    return f"the data has {_count(count, 'problem')}: fix the files, or leave them out with --skip_bad true."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _listed(problems: list[str], limit: int) -> str:
    lines = problems[:limit]
    if len(problems) > limit:
        lines.append(f"and {len(problems) - limit} more: --mode check lists them all")
    return "".join(f"\n  {line}" for line in lines)
