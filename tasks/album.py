"""Find the image that a label file names. The path in the label may be another machine's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from common.errors import UserError
from common.tasks import images
from common.tasks.splits import split_of
from tasks.names import plain


class Album:
    """The images under a folder, by each ending of their paths, with or without the suffix."""

    def __init__(self, folder: Path, paths: Iterable[Path]) -> None:
        self.folder = folder
        self._folder_names: set[str] = set()
        # The split "" has every image, so that no lookup needs to go through a list.
        self._found: dict[tuple[tuple[str, ...], str], list[Path]] = defaultdict(list)
        self._by_path: dict[Path, Path] = {}
        for path in filter(images.is_image, paths):
            self._by_path[path] = path
            parents = tuple(map(plain, path.parent.parts))
            self._folder_names.update(parents[-1:])
            # Endings above the data's own folder cannot tell its images apart.
            starts = range(max(len(folder.parts) - 1, 0), len(parents) + 1)
            for split in {"", split_of(path.parent, folder)}:
                for name in {plain(path.name), plain(path.stem)}:
                    for start in starts:
                        self._found[(*parents[start:], name), split].append(path)

    def find(self, name: str, split: str = "") -> list[Path]:
        """The images that share the longest ending with `name`. Of several, those in `split` win."""
        parts = tuple(plain(name).replace("\\", "/").split("/"))
        ending = parts[-1:]
        for length in range(2, len(parts) + 1):
            if (parts[-length:], "") in self._found:
                ending = parts[-length:]
            elif length == 2 and parts[-2] in self._folder_names:
                return []  # that folder is here, so it must hold the image
        return self._found.get((ending, split)) or self._found.get((ending, ""), [])

    def find_one(self, name: str, label_file: Path, where: str) -> Path:
        """The one image that a label file means. `where` is the label's place, for the message."""
        split = split_of(label_file, self.folder)
        found = self.find(name, split)
        if len(found) == 1:
            return found[0]
        if beside := self._by_path.get(label_file.parent / name.replace("\\", "/")):
            return beside
        if not found:
            raise UserError(
                f"{where}: there is no image {name!r} under {self.folder}: add it, or fix the path."
            )
        raise UserError(f"{where}: {len(found)} images under {self.folder} match {name!r}: add its folder.")
