"""Where the frozen files of each release lie, and the commands of its stored runs."""

import copy
import json
import os
import runpy
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from tests.harness.support import ROOT, Machine

STORED = ROOT / "tests" / "stored" / "e16f598"  # as plain folders
EARLIER = "08a2f58"
ARCHIVES = ROOT / "tests" / "stored" / EARLIER  # as archives, since a ResNet of zeros then takes little room

LIGHTNING = "docs/new_model_lightning.py"
LOGS = "output/safe/logs.zip"  # where that block delivers

# Another processor stored the runs, and rounds in another way. That may also tip a few answers.
RELATIVE = 1e-3
COUNTED = ("accuracy", "miou", "hmean", "precision", "recall")
COUNTED_MARGIN = 0.02


@dataclass
class Recipe:
    script: str
    flags: str
    stop: int = 0  # the step at which the stored run stopped; 0: it finished
    has_eval: bool = True

    def machine(self, folder, scripts):
        return Machine(folder, scripts / self.script, self.flags.split())


# Each unfinished run stops within its second epoch, so it holds a history, a best and partial sums.
EARLIER_RECIPES = {
    "toy": Recipe("tests/toy.py", "--data_url data", stop=13),
    "toy-finished": Recipe("tests/toy.py", "--epoch_size 1", has_eval=False),
    "lenet": Recipe("train_lenet_ms.py", "--epoch_size 2 --batch_size 200 --steps_per_call 1", stop=30),
    "lenet-finished": Recipe(
        "train_lenet_ms.py", "--epoch_size 1 --batch_size 200 --steps_per_call 1", has_eval=False
    ),
    "pytorch": Recipe("docs/new_model_pytorch.py", "", stop=40, has_eval=False),
    "keras": Recipe(
        "train_keras.py",
        "--data_url data --encoder resnet18 --imagenet false --image_size 32 --embedding_size 4 "
        "--hidden_size 4 --val_share 0.25 --epoch_size 3 --batch_size 4 --lr 0.01",
        stop=8,
    ),
}

# Each is stored twice, as NAME and NAME-finished. The labels of DBNet and the captions are in GBK.
RECIPES = {
    "lenet": EARLIER_RECIPES["lenet"],
    "dbnet": Recipe(
        "train_dbnet_ms.py",
        "--data_url data --imagenet_file ../zeros.safetensors --inner_channels 16 --crop_size 64 "
        "--scale_range 0.5,1 --eval_size 64,96 --batch_size 2 --epoch_size 2 --eval_every 1 --num_workers 0 "
        "--context_mode pynative",
        stop=3,
    ),
    "keras": EARLIER_RECIPES["keras"],
    "segmentation": Recipe(
        "train_torch_seg.py",
        "--data_url data --imagenet_file ../zeros.safetensors --decoder_channels 1,2,4,4 --crop_size 64 "
        "--val_share 0.34 --batch_size 2 --epoch_size 2 --num_workers 0",
        stop=3,
    ),
    "own-loop": Recipe("docs/reference_1.py", "--epoch_size 4", stop=15, has_eval=False),
}
# The finished own loop, trained further under another name, and stopped.
FORK = ("--ckpt_load_name", "checkpoint", "--ckpt_save_name", "fork", "--lr", 0.003)
FORK_STOP = 15


def unpack_scripts(release, folder):
    """They are in an archive, so that no formatter and no search-and-replace can reach them."""
    with zipfile.ZipFile(Path(__file__).with_name(f"{release}-scripts.zip")) as archive:
        archive.extractall(folder)
    return folder


def unpack_run(name, folder, scripts):
    """An empty machine whose --train_url holds a run of the latest release."""
    shutil.unpack_archive(ARCHIVES / f"{name}.tar.xz", folder)
    recipe = RECIPES["own-loop" if name == "fork" else name.removesuffix("-finished")]
    return recipe.machine(folder, scripts)


def without_flags(machine):
    """The same machine without the recipe, which is for training. Only the data's place is kept."""
    other = copy.copy(machine)
    other.flags = ["--data_url", "data"] if "--data_url" in machine.flags else []
    return other


def evaluate(machine):
    output = without_flags(machine).run("--mode", "eval", "--ckpt_load_name", "checkpoint")
    return json.loads(output.splitlines()[-1])


def lightning_weights(logs):
    """The weights with which the documented block ends, as one list."""
    import torch  # slow, and only this needs it

    with zipfile.ZipFile(logs) as archive, archive.open("checkpoints/epoch=3-step=128.ckpt") as file:
        state = torch.load(file, weights_only=True)["state_dict"]
    return torch.cat([tensor.flatten() for tensor in state.values()]).tolist()


def assert_holds(found, expected, key=""):
    """Every value of the release is there. Later code may add keys."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(found[name], value, name)
    elif isinstance(expected, list):
        assert len(found) == len(expected), key
        for item, value in zip(found, expected):
            assert_holds(item, value, key)
    elif isinstance(expected, float):
        margin = COUNTED_MARGIN if key.endswith(COUNTED) else 1e-5
        assert found == pytest.approx(expected, rel=RELATIVE, abs=margin), key
    else:
        assert found == expected, key


def assert_finishes(machine, expected, stored_step, *flags, name="checkpoint"):
    steps_left = expected["result"]["step"] - stored_step
    # A fresh start would give the same metrics, but cannot reach the end within this limit.
    assert "was edited" not in machine.run(*flags, "--stop_after_steps", steps_left + 1)
    result = machine.result(name)
    # The job rightly says so if this machine's processor, threads or libraries differ. Nothing else may.
    is_other_machine = str(result.get("inexact_reason")).startswith(f"at step {stored_step}, ")
    unbroken = {key: value for key, value in expected["result"].items() if key != "resumes"}
    if "evaluations" in result:  # a Trainer run's, which the release called epochs
        unbroken["evaluations"] = unbroken.pop("epoch")
    assert_holds(result | ({"exact": True} if is_other_machine else {}), unbroken)
    assert_holds(machine.rows(name), expected["rows"])
    assert [path for path in expected["outputs"] if not (machine.store / path).is_file()] == []


def assert_stays_finished(machine, expected):
    checkpoints, rows = machine.checkpoints(), machine.rows()
    # A job that trained would stop at once, and leave another checkpoint.
    machine.run("--stop_after_steps", 1)
    assert machine.checkpoints() == checkpoints
    assert machine.rows() == rows
    assert_holds(machine.result(), expected["result"])


def assert_lightning_finishes(stored_logs, script, folder, expected):
    """In this process, since importing Lightning takes ten seconds."""
    logs = folder / LOGS
    logs.parent.mkdir(parents=True)
    shutil.copy(stored_logs, logs)
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.dict(os.environ),
    ):  # Lightning leaves its seed there
        patch.chdir(folder)
        runpy.run_path(str(script))
    assert_holds(lightning_weights(logs), expected)
    # A fresh start would end with the same weights, but would drop the stored logs.
    with zipfile.ZipFile(logs) as archive:
        assert any(name.startswith("earlier/") for name in archive.namelist())
