"""Read one caption file: AI Challenger, COCO or Karpathy JSON, a Flickr token file, or CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common import files
from common.errors import UserError
from common.tasks import images
from common.tasks.scan import Scan
from tasks.names import is_true

LIMIT_MB = 512
HEAD_LINES = 20  # a header may follow a title
PEEK_BYTES = 64 * 1024
TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".token")
IMAGE_COLUMNS = ("image", "image_name", "image_path", "image_id", "file_name", "filename", "file")
CAPTION_COLUMNS = ("caption", "comment", "text")
REJECTION_MARKS = ("is_rejected", "is_precanned")  # VizWiz: spam, and the stock sentence for a poor photo
IMAGE_SUFFIX = rf"(?i:{'|'.join(map(re.escape, images.SUFFIXES))})"
KARPATHY_RECORD = '{"filename": "a.jpg", "split": "train", "sentences": [{"raw": "A dog runs."}]}'
TOKEN_ROW = re.compile(r'"?([^#\t]+)(?:#[a-z]+)?#\d+"?(?:\s+([^\t]*))?')


class Row(NamedTuple):
    place: str  # the file, and the line or record
    image: str = ""  # empty if the record is malformed, and then `text` says what it should be
    text: str = ""
    split: str = ""
    is_rejected: bool = False


def has_captions(path: Path) -> bool:
    """By a glance at the file's two ends."""
    if path.suffix.lower() not in (".json", *TEXT_SUFFIXES) or not path.is_file():
        return False
    ends = files.glance(path)
    if path.suffix.lower() == ".json":  # COCO's captions come last
        return bool(re.search(rb'"caption"\s*:', ends)) or is_karpathy(path)
    head = ends[:PEEK_BYTES]
    lines = [line for line in head.decode("ascii", "ignore").splitlines() if line.strip()][:HEAD_LINES]
    row = rf"{IMAGE_SUFFIX}(#\S+\s|\"?\s*[,;|\t]\W*\w*[^\W\d])"
    # Flickr8k's tables of judgements name two images on a line.
    return any(
        _header(line) or (re.search(row, line) and len(re.findall(IMAGE_SUFFIX, line)) == 1) for line in lines
    )


def is_karpathy(path: Path) -> bool:
    return path.suffix.lower() == ".json" and bool(re.search(rb'"sentences"\s*:\s*\[', files.glance(path)))


def read(path: Path, scan: Scan) -> Iterator[Row]:
    if path.suffix.lower() == ".json":
        return _json_rows(path, files.read_json(path, LIMIT_MB, scan.encoding))
    text = files.read_text(path, LIMIT_MB, scan.encoding)
    is_token_file = re.search(rf'^[^,\n]*{IMAGE_SUFFIX}(#[a-z]+)?#\d+"?\s', text[:PEEK_BYTES], re.MULTILINE)
    return _token_rows(path, text) if is_token_file else _csv_rows(path, text, scan)


def lines_of(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """The place and the text of each line that is not blank."""
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):  # files that were joined have a BOM inside
            yield f"{path}, line {number}", line


def _is_rejected(record: dict[str, Any]) -> bool:
    return any(is_true(record.get(mark)) for mark in REJECTION_MARKS)


def _token_rows(path: Path, text: str) -> Iterator[Row]:
    for place, line in lines_of(path, text):
        match = TOKEN_ROW.fullmatch(line)
        yield (
            Row(place, match[1], match[2] or "")
            if match
            else Row(place, text="IMAGE#N and a caption with no tab in it")
        )


def _json_rows(path: Path, content: Any) -> Iterator[Row]:
    names = None
    if isinstance(content, dict) and isinstance(content.get("images"), list):
        listed = [entry for entry in content["images"] if isinstance(entry, dict)]
        if "annotations" not in content and any("sentences" in entry for entry in listed):
            for number, entry in enumerate(content["images"], 1):
                yield from _karpathy_rows(f"{path}, image {number}", entry)
            return
        names = {str(entry.get("id")): entry.get("file_name") for entry in listed}
        content = content.get("annotations")
    if not isinstance(content, list):
        raise UserError(
            f"{path} is neither a list of image_id and caption, COCO captions nor Karpathy's splits: check --captions."
        )
    for number, record in enumerate(content, 1):
        yield from _record_rows(f"{path}, record {number}", record if isinstance(record, dict) else {}, names)


def _karpathy_rows(place: str, entry: Any) -> list[Row]:
    try:
        image = "/".join(filter(None, [entry.get("filepath"), entry["filename"]]))
        texts = [(sentence["raw"].strip(), _is_rejected(sentence)) for sentence in entry["sentences"]]
        split = entry["split"].strip().lower()
    except (AttributeError, KeyError, TypeError):
        return [Row(place, text=KARPATHY_RECORD)]
    # The rest of COCO's validation images, which the usual recipes train on.
    split = "train" if split == "restval" else split
    if not image:
        return [Row(place, text=KARPATHY_RECORD)]
    return [Row(place, image, text, split, is_rejected) for text, is_rejected in texts or [("", False)]]


def _record_rows(place: str, record: dict[str, Any], names: dict[str, Any] | None) -> list[Row]:
    image, texts = record.get("image_id"), record.get("caption")
    image = image if names is None else names.get(str(image))
    texts = texts if isinstance(texts, list) else [texts]
    if not (image and isinstance(image, (str, int)) and all(isinstance(text, str) for text in texts)):
        return [Row(place, text=f"a caption and an image_id{'' if names is None else ' that images lists'}")]
    return [Row(place, str(image), text, is_rejected=_is_rejected(record)) for text in texts or [""]]


def _column_names(line: str, delimiter: str) -> list[str]:
    return [name.strip().strip('"').lower() for name in line.split(delimiter)]


def _header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the column names, if the line names an image and a caption column."""
    for delimiter in ",;\t|":
        names = _column_names(line, delimiter)
        if set(names) & set(IMAGE_COLUMNS) and set(names) & set(CAPTION_COLUMNS):
            return delimiter, names
    return None


def _hides_the_captions(names: list[str]) -> bool:
    """Whether this is a header that says that the rest of a row is not just a caption."""
    others = set(names[1:]) - {""}
    return bool(set(names) & set(IMAGE_COLUMNS)) and (len(others) > 1 or "split" in others)


def _csv_rows(path: Path, text: str, scan: Scan) -> Iterator[Row]:
    head = text[:PEEK_BYTES].split("\n")[:HEAD_LINES]
    title_lines = next(
        (n for n, line in enumerate(head) if _header(line) or re.search(IMAGE_SUFFIX, line)), 0
    )
    first = head[title_lines]
    after_image = re.search(rf"{IMAGE_SUFFIX}\"? *([,;|\t])", first)
    header = _header(first)
    if not (header or after_image):
        raise UserError(f"{path} holds no captions that can be read: begin it with the line image,caption.")
    delimiter, names = header or (after_image[1] if after_image else "", ["image", "caption"])
    if not header and any(_hides_the_captions(_column_names(line, delimiter)) for line in head[:title_lines]):
        scan.doubt(
            f"the header of {path} does not say which column has the captions: name that column caption."
        )
    image_at, caption_at = (
        next(names.index(name) for name in choices if name in names)
        for choices in (IMAGE_COLUMNS, CAPTION_COLUMNS)
    )
    keys = [name.replace(" ", "_") for name in names]
    reader, number = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            place, number = f"{path}, line {number + 1}", reader.line_num
            line = delimiter.join(cells).strip()
            if number <= title_lines or not line.strip(delimiter + " \x1a") or _header(line.lstrip("\ufeff")):
                continue
            while len(cells) > len(names) and not cells[-1].strip():
                cells.pop()
            if caption_at == len(names) - 1 and len(cells) > len(names):  # commas that were not quoted
                cells[caption_at:] = [", ".join(cells[caption_at:])]
            if any(re.search(rf"\n.*{IMAGE_SUFFIX}", cell) for cell in cells):
                yield Row(place, text="a row whose quotes are closed")
            elif len(cells) != len(names) or not cells[image_at].strip():
                yield Row(place, text=delimiter.join(names))
            else:
                split = cells[names.index("split")].strip() if "split" in names else ""
                is_rejected = _is_rejected(dict(zip(keys, cells)))
                yield Row(place, cells[image_at].strip(), cells[caption_at], split, is_rejected)
    except csv.Error as error:
        raise UserError(f"{path}, line {number + 1} is not valid CSV ({error}): close its quotes.") from None
