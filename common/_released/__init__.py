"""What earlier releases offered under other paths and names. Nothing in the project itself uses those."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED_MODULES = {
    "common.archives": "common.storage.archives",
    "common.batches": "common.run.batches",
    "common.features": "common.run.features",
    "common.group": "common.run.ranks",
    "common.imagenet": "common.frameworks.imagenet",
    "common.inputs": "common.storage.inputs",
    "common.loader": "common.run.loader",
    "common.qizhi": "common.run.qizhi",
    "common.record": "common.checkpoint.record",
    "common.state": "common.frameworks.state",
    "common.stopping": "common.run.stopping",
    "common.threads": "common.storage.threads",
}

MOVED_NAMES = {
    "common.checkpoint.DamagedError": "common.checkpoint.manifest:DamagedError",
    "common.checkpoint.FIRST": "common.checkpoint.manifest:FIRST",
    "common.checkpoint.FORMAT_VERSION": "common.checkpoint.manifest:FORMAT_VERSION",
    "common.checkpoint.IncompleteError": "common.checkpoint.manifest:IncompleteError",
    "common.checkpoint.MANIFEST": "common.checkpoint.manifest:MANIFEST",
    "common.checkpoint.Manifest": "common.checkpoint.manifest:Manifest",
    "common.checkpoint.NAME_PATTERN": "common.checkpoint.manifest:NAME_PATTERN",
    "common.checkpoint.Record": "common.checkpoint.record:Record",
    "common.checkpoint.Shelf": "common._released.adapters:Shelf",
    "common.checkpoint.commit": "common._released.adapters:commit",
    "common.checkpoint.new_name": "common.checkpoint.manifest:new_name",
    "common.checkpoint.newest_first": "common.checkpoint.manifest:newest_first",
    "common.checkpoint.retained": "common.checkpoint.results:wanted_checkpoints",
    "common.checkpoint.sequence_of": "common.checkpoint.manifest:sequence_of",
    "common.run.Stopped": "common.run.stopping:Stopped",
    "common.storage.inputs.holding": "common.storage.inputs:locked",
    "common.tasks.captions.data.PROBLEMS_SHOWN": "common.tasks.scan:PROBLEMS_SHOWN",
    "common.tasks.segmentation.data.CAMVID_CLASSES": "common.tasks.segmentation.classes:CAMVID_CLASSES",
    "common.tasks.segmentation.data.CAMVID_NAME": "common.tasks.segmentation.classes:CAMVID_NAME",
    "common.tasks.segmentation.data.VOC_CLASS_COUNT": "common.tasks.segmentation.voc:CLASS_COUNT",
    "common.tasks.segmentation.layout.IMAGE_FOLDER": "common.tasks.segmentation.groups:IMAGE_FOLDER",
    "common.tasks.segmentation.layout.MASK_FOLDER": "common.tasks.segmentation.groups:MASK_FOLDER",
    "common.tasks.segmentation.layout.MASK_SUFFIX": "common.tasks.segmentation.groups:MASK_SUFFIX",
    "common.tasks.segmentation.layout.SPLITS": "common.tasks.splits:SPLITS",
    "common.tasks.segmentation.masks.TABLE_NAMES": "common.tasks.segmentation.color_table:TABLE_NAMES",
    "common.tasks.segmentation.masks.VOID_NAMES": "common.tasks.segmentation.color_table:VOID_NAMES",
    "common.tasks.segmentation.masks.read_color_table": "common.tasks.segmentation.color_table:read",
    "common.tasks.text.data.Page": "common.tasks.text.data:LabelledImage",
    "common.tasks.text.data.SPLIT_WORD": "common.tasks.splits:SPLIT_WORD",
    "common.tasks.text.data.by_image": "common.tasks.text.layout:by_image",
    "common.uploader.Uploader": "common._released.adapters:Uploader",
}

# The SHA-256 of each text that a script was shipped with. A run that one of them finished is finished
# for the others too. Any other text is a user's edit.
SHIPPED_SCRIPTS = {
    "train_dbnet_ms.py": (
        "93cffb065515329d1955e2308b9be5f389903fb7e8344d0e1b9cccd4cf1cd61a",
        "47e3b675c73021c4593dcec2035d4dbbb2f31876bf5f9c90ad5374288b73b3fb",
    ),
    "train_keras.py": (
        "4908ee64e54c5561cf2a1fe96f56cb8d7199cb07a597e9f03515879145c9bd4d",
        "d6d772f72eed17faad70336cb0b40f8b35429699936e95827d2a37b92dd35dc7",
    ),
    "train_lenet_ms.py": (
        "2fdd7977c15c80cbd8a8d12fca2c1adc6275d2d847bf57061f03769a4cf1d0dc",
        "58a2d83ea67801e4ee68525db0508014de304443d7a2d8f6c581ba344bd87824",
    ),
    "train_torch_seg.py": (
        "704a867d9d08db358b55d998005701868589ec7ed242a07abe4faaa700973353",
        "f09b6ce0fc4595ad7c9ad8d00f6f2bf7b89b7d1e5b1ee35e170636bc808e2526",
    ),
    "examples/train_torch_cls.py": (
        "0d9d1001f1c0a266462fafb3aa9215d08eac2f6284c26726ac1d788963ad071e",
        "ef448fafcbc9cbfd56396d87c75f70c3422340076b4c02b274c1209d592010ce",
    ),
}


def old_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which finds the names that have moved out of it."""

    def find(name: str) -> Any:
        path = f"{module}.{name}"
        if path in MOVED_MODULES:
            return importlib.import_module(path)
        if path in MOVED_NAMES:
            return pkgutil.resolve_name(MOVED_NAMES[path])
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes an old path give the very same module as the new one."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


# First, so that a file which an upgrade in place left behind is never imported.
sys.meta_path.insert(0, MovedModules())
