"""See, compare, check, fetch and prune the runs in a folder, or at an obs:// or s3:// URL.

python -m tools.runs list obs://bucket/output
python -m tools.runs show obs://bucket/output NAME

PLACE is what --train_url was. Exit status: 0 done, 1 damage or a store that fails, 2 a bad request.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress

from common.report import exit_on_error
from tools.runs.comparing import compare
from tools.runs.listing import list_runs, show
from tools.runs.pruning import prune
from tools.runs.pulling import pull
from tools.runs.verifying import verify


def main(argv: Sequence[str] | None = None) -> None:
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot spell
    with exit_on_error(), suppress(BrokenPipeError):  # as under `head`
        command(**arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "training-runs", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: object) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        own.add_argument("place", metavar="PLACE", help="a folder, or an obs:// or s3:// URL")
        own.set_defaults(command=command)
        return own

    own = add("list", list_runs)
    own.add_argument("--json", dest="as_json", action="store_true", help="print a list of objects")

    add("show", show).add_argument("name", metavar="NAME")

    own = add("compare", compare)
    own.add_argument("names", metavar="NAME", nargs="+")
    own.add_argument("--picture", default="compare.png", metavar="FILE", help="default: compare.png")

    add("verify", verify).add_argument("name", metavar="NAME", nargs="?", help="default: every run")

    own = add("pull", pull)
    own.add_argument("name", metavar="NAME")
    own.add_argument("folder", metavar="FOLDER")
    own.add_argument(
        "--weights", dest="which", choices=["best", "last"], default="best", help="default: best"
    )
    own.add_argument("--overwrite", action="store_true", help="replace other files of the same names")

    own = add("prune", prune)
    own.add_argument("name", metavar="NAME")
    own.add_argument(
        "--yes", dest="is_confirmed", action="store_true", help="delete, instead of only showing"
    )
    own.add_argument(
        "--only_newest", action="store_true", help="also delete the best checkpoint; its weights stay"
    )
    return parser
