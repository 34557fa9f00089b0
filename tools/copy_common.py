"""Copy common/ into a project under another name, for a project that has a `common` of its own.

python -m tools.copy_common my_project/resumable

Then write `from resumable.run import Run`.
"""

from __future__ import annotations

import argparse
import keyword
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "common"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="the new folder; its name becomes the package's name")
    folder = parser.parse_args(argv).folder
    if not folder.name.isidentifier() or keyword.iskeyword(folder.name):
        parser.error(f"Python cannot import {folder.name!r}: use letters, digits and _ in the folder's name")
    if folder.exists():
        parser.error(f"{folder} exists already: delete it first, or choose another name")
    shutil.copytree(SOURCE, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in folder.rglob("*.py"):
        text = re.sub(r"\bcommon(?=\.\w| import )", folder.name, path.read_text(encoding="utf-8"))
        path.write_text(text, encoding="utf-8")
    print(f"Copied. Now write: from {folder.name}.run import Run")


if __name__ == "__main__":
    main()
