"""The environments that Qizhi and ModelArts give a job."""

import json
import os
import shutil

from common.storage import FolderStore
from tests.harness.support import DOUBLES, ROOT


def on_qizhi(machine, mode, obs, dataset=None, model=None):
    """Make a machine a Qizhi job. Returns its destination, and the disks that die with it."""
    disk = machine.folder / "disk"
    machine.places = ["--device_target", "CPU"]
    machine.env |= {
        f"LOCAL_{kind}_PATH": str(disk / kind.lower()) for kind in ("CODE", "DATASET", "PRETRAIN_MODEL")
    }
    machine.env |= {
        "DATA_DOWNLOAD_METHOD": mode,
        "DATASET_NEED_UNZIP": str(bool(dataset and dataset.is_file())).lower(),
    }
    machine.env["RESUMABLE_TRAINING_CACHE"] = str(disk / "cache")
    if mode == "MOUNT":  # the mounts outlive the container
        machine.local = machine.store
        machine.env["LOCAL_OUTPUT_PATH"] = str(machine.store)
        places = disk / "dataset", disk / "pretrain_model"
    else:
        machine.local, machine.store = disk / "output", obs / "bucket/job/output"
        machine.env |= {"LOCAL_OUTPUT_PATH": str(machine.local), "OUTPUT_URL": "s3:///bucket/job/output/"}
        machine.env |= {"CODE_URL": "", "PYTHONPATH": os.pathsep.join(map(str, (ROOT, DOUBLES)))}
        places = obs / "bucket/inputs", obs / "bucket/inputs"
    for source, place, key, variable in zip(
        (dataset, model), places, ("dataset", "model"), ("DATASET", "PRETRAIN_MODEL")
    ):
        listed = []
        if source:
            place.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, place / source.name)
            listed = [{f"{key}_name": source.name, f"{key}_url": f"s3:///bucket/inputs/{source.name}"}]
        machine.env[f"{variable}_URL"] = json.dumps(listed)
    return FolderStore(machine.store), [machine.local, disk] if mode == "MOXING" else [disk / "cache"]
