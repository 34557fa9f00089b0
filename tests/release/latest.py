"""The runs that the latest release stored, and the commands that made them."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.harness.launchers import run_two
from tests.harness.support import ROOT, Machine

RELEASE = "1052d07"
ARCHIVES = ROOT / "tests" / "stored" / RELEASE
PROGRAMS = Path(__file__).with_name("programs")
LIGHTNING = "docs/own_model_lightning.py"


@dataclass
class Recipe:
    script: str  # in PROGRAMS, or else among the release's own files
    stop: int  # inside the second epoch, so that the run holds a history, a best and partial sums
    kind: str = ""
    flags: str = ""
    ranks: int = 1

    def machine(self, folder, scripts):
        script = PROGRAMS / self.script if (PROGRAMS / self.script).exists() else scripts / self.script
        machine = (TwoRanks if self.ranks == 2 else Machine)(folder, script, self.flags.split())
        machine.env |= {"KIND": self.kind, "OMP_NUM_THREADS": "1"}
        machine.launcher = [sys.executable, "-W", "ignore"]
        return machine


class TwoRanks(Machine):
    def run(self, *flags, status=0):
        return run_two(self, flags, flags, status)[0]


# Each is stored twice, as NAME and NAME-finished.
RECIPES = {
    "lenet": Recipe("train_lenet_ms.py", 30, flags="--epoch_size 2 --batch_size 200"),
    "torch": Recipe("torch_loop.py", 11),
    "torch-paired": Recipe("torch_loop.py", 11, "paired"),
    "steps": Recipe("torch_loop.py", 13, "steps"),
    "sharded": Recipe("sharded.py", 11, ranks=2),
    "lora": Recipe("lora.py", 11),
    "tf-data": Recipe("tf_data.py", 11),
    "tf-data-paired": Recipe("tf_data.py", 11, "paired"),
    "keras-arrays": Recipe("tf_data.py", 11, "arrays"),
    "ms-dataset": Recipe("ms_dataset.py", 13),
    "ms-split": Recipe("ms_dataset.py", 11, "split"),
    "ms-blocks": Recipe("ms_blocks.py", 12),
}


def unpack_run(name, folder, scripts):
    """An empty machine whose --train_url holds that run."""
    shutil.unpack_archive(ARCHIVES / f"{name}.tar.xz", folder)
    return RECIPES[name.removesuffix("-finished")].machine(folder, scripts)
