"""Pair images with mask images by their names, in whatever folders they lie."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from common.errors import UserError
from common.report import log
from common.tasks.scan import Scan
from tasks.segmentation.groups import IMAGE, MASK, Group, shared_start
from tasks.segmentation.pairs import Labels, Pair

FORMAT = "mask images"
# Which of Group.names to compare, as (the mask's, the image's), from the surest to the loosest.
COMPARISONS = ((0, 0), (1, 0), (1, 1), (2, 2))

Match = dict[Path, Path]  # mask: image


class Pairing:
    """Groups that a word or a flag calls masks find their images first. Content decides about the rest."""

    def __init__(self, groups: list[Group], scan: Scan) -> None:
        self.groups, self.scan = groups, scan
        self._mask_of: dict[Path, Path] = {}
        self._group_of = {path: group for group in groups for path in group.paths}
        self._shared_parts = shared_start(group.parts for group in groups)
        self._splits = {group: group.split_folder(self._shared_parts)[0] for group in groups}
        self._indexes: dict[tuple[Group, int], dict[str, list[Path]]] = {}
        self._twice_named: set[Path] = set()

    def by_words(self) -> bool:
        """Returns whether there are any pairs."""
        self._pair([group for group in self.groups if group.role == MASK])
        return bool(self._mask_of)

    def by_content(self) -> bool:
        paired = {self._group_of[image] for image in self._mask_of}
        verdicts: dict[str, bool] = {}
        found = []
        for group in self.groups:
            if not group.role and group not in paired and len(self.groups) > 1:
                kind = re.sub(r"\d+", "", group.pattern)  # case1/scan and case2/scan are alike
                if kind not in verdicts:
                    verdicts[kind] = group.looks_like_masks()
                found += [group] if verdicts[kind] else []
        for group in found:
            group.role = MASK
        self._pair(found)
        return bool(self._mask_of)

    def labels(self) -> Labels:
        """The pairs in their splits. What has no partner is a problem, or else is none of the data set."""
        labels = Labels(FORMAT, {})
        paired = {self._group_of[path] for pair in self._mask_of.items() for path in pair}
        shared_parts = shared_start(group.parts for group in paired)
        splits = {group: group.split_folder(shared_parts) for group in paired}
        for image in sorted(self._mask_of, key=lambda path: (*self._group_of[path].place, path.stem)):
            mask = self._mask_of[image]
            split, folder = max(splits[self._group_of[image]], splits[self._group_of[mask]], key=any)
            labels.splits.setdefault(split or "train", []).append(Pair(image, mask))
            labels.split_folders.add(folder)
        self._account_for_the_rest(paired)
        return labels

    def refuse(self, folder: Path) -> UserError:
        """There are no pairs. Two groups with the same names may still be what the user means."""
        for one in self.groups[:100]:
            for other in (other for other in self.groups[:100] if other is not one):
                if self._match(one, other)[1]:
                    return _two_readings("which files are the masks", [(other, one), (one, other)])
        return UserError(
            f"there are no images with masks of the same names under {folder}: name the two folders with "
            "--image_dir and --mask_dir. Pascal VOC, Cityscapes, LabelMe and COCO are read too."
        )

    def _pair(self, mask_groups: list[Group]) -> None:
        candidates = [group for group in self.groups if group.role != MASK]
        by_place = defaultdict(list)
        for group in candidates:
            by_place[group.place].append(group)
        for masks in mask_groups:
            matches = self._best_matches(masks, by_place[masks.place]) or self._best_matches(
                masks, candidates
            )
            for pictures, match in matches:
                for mask, image in match.items():
                    rival = self._mask_of.setdefault(image, mask)
                    if rival != mask and self._group_of[rival] is masks:
                        self._same_name(rival, mask)
                    elif rival != mask:
                        choices = [(pictures, self._group_of[rival]), (pictures, masks)]
                        raise _two_readings(f"which mask belongs to {image}", choices)

    def _best_matches(self, masks: Group, candidates: list[Group]) -> list[tuple[Group, Match]]:
        """One folder of masks may serve several of images, such as train and val, if their names differ."""
        by_nearness = defaultdict(list)
        for group in candidates:
            if len({self._splits[group], self._splits[masks]} - {""}) < 2:
                by_nearness[_nearness(masks, group)].append(group)
        for nearness in sorted(by_nearness, reverse=True):
            found = [(group, *self._match(masks, group)) for group in by_nearness[nearness]]
            found = [each for each in found if each[2]]
            if not found:
                continue
            surest = min((rank, group.role != IMAGE) for group, rank, _ in found)
            best = [(group, match) for group, rank, match in found if (rank, group.role != IMAGE) == surest]
            owners: dict[Path, Group] = {}
            for group, match in best:
                for mask in match:
                    if owners.setdefault(mask, group) is not group:
                        choices = [(owners[mask], masks), (group, masks)]
                        raise _two_readings(f"which image belongs to {mask}", choices)
            return best
        return []

    def _match(self, masks: Group, pictures: Group) -> tuple[int, Match]:
        """The pairs of two groups, and the surest comparison that found any."""
        match: Match = {}
        surest = len(COMPARISONS)
        for rank, (mask_way, image_way) in enumerate(COMPARISONS):
            is_loose = rank > 1
            if is_loose and match:
                break
            index = self._index(pictures, image_way)
            for mask, name in zip(masks.paths, masks.names[mask_way]):
                if mask not in match and name in index and not (is_loose and len(index[name]) > 1):
                    match[mask], surest = index[name][0], min(surest, rank)
            if is_loose and len(match) <= min(len(masks.paths), len(pictures.paths)) / 2:
                match, surest = {}, len(COMPARISONS)  # a few alike numbers are chance
        return surest, match

    def _index(self, group: Group, way: int) -> dict[str, list[Path]]:
        if (group, way) not in self._indexes:
            index = self._indexes[group, way] = {}
            for path, name in zip(group.paths, group.names[way]):
                index.setdefault(name, []).append(path)
        return self._indexes[group, way]

    def _same_name(self, first: Path, second: Path) -> None:
        self._twice_named.add(second)
        self.scan.problem(f"{first} and {second} have the same name: remove or rename one.")

    def _account_for_the_rest(self, paired: set[Group]) -> None:
        used = {*self._mask_of, *self._mask_of.values(), *self._twice_named}
        folders = {group.folder for group in paired}
        shared_parts = shared_start(group.parts for group in paired)
        role_folders = {
            part for group in paired for part in group.parts[shared_parts:] if part.lower() not in group.place
        }
        unrelated: list[Path] = []
        for group in self.groups:
            rest = [path for path in group.paths if path not in used]
            split, named_by = group.split_folder(max(len(group.parts) - 1, 0))
            is_split_folder = bool(named_by) and named_by.lower() == "".join(group.place[-1:])
            is_related = group.folder not in folders and (is_split_folder or role_folders & set(group.parts))
            # A contest's test images have no masks.
            if group not in paired and (split == "test" or not is_related):
                unrelated += rest
                continue
            namesakes = self._index(group, 0) if rest else {}
            for path in rest:
                first = namesakes.get(path.stem, [path])[0]
                if first != path:
                    self._same_name(first, path)
                else:
                    missing = "image" if group.role == MASK else "mask"
                    self.scan.problem(
                        f"{path} has no {missing} of the same name: add it, or remove the file."
                    )
        if unrelated:
            log.info(f"Leaving out {len(unrelated)} images that belong to no pair, such as {unrelated[0]}.")


def _nearness(masks: Group, pictures: Group) -> int:
    return len(set(masks.parts) & set(pictures.parts))


def _two_readings(question: str, choices: Sequence[tuple[Group, Group]]) -> UserError:
    """A split's name becomes *, so that the flags take the other splits along."""
    lines = []
    for pictures, masks in choices:
        split_folder = pictures.split_folder(0)[1]
        is_shared = split_folder in set(pictures.parts) & set(masks.parts)
        image_dir, mask_dir = (
            "/".join("*" if is_shared and part == split_folder else part for part in group.pattern.split("/"))
            for group in (pictures, masks)
        )
        lines.append(f"\n  --image_dir {shlex.quote(image_dir)} --mask_dir {shlex.quote(mask_dir)}")
    return UserError(f"the names do not tell {question}. Choose one reading:{''.join(lines)}")
