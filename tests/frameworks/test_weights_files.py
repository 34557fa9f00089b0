"""A weights file carries its settings, where the framework's own loader does not stumble over them."""

import zipfile

import numpy as np
import pytest

from common.checkpoint import embedded
from config import SegmentationConfig

SETTINGS = {"class_names": ["天空", "PK\x05\x06", "a" * 300], "scale": 0.5}


def test_pytorch(tmp_path):
    import torch

    path = tmp_path / "weights.pth"
    torch.save({"w": torch.arange(5.0)}, path)
    embedded.add(path, SETTINGS)
    assert embedded.read(path) == SETTINGS
    for options in ({}, {"mmap": True}):
        assert torch.load(path, weights_only=True, **options)["w"].tolist() == [0, 1, 2, 3, 4]


def test_mindspore(tmp_path):
    import mindspore as ms

    path = tmp_path / "weights.ckpt"
    ms.save_checkpoint([{"name": "w", "data": ms.Tensor(np.arange(5, dtype=np.float32))}], str(path))
    path.chmod(0o644)
    embedded.add(path, SETTINGS)
    assert embedded.read(path) == SETTINGS
    assert {name: p.asnumpy().tolist() for name, p in ms.load_checkpoint(str(path)).items()} == {
        "w": [0, 1, 2, 3, 4]
    }


@pytest.mark.parametrize("content", [b"", b'{"w": [1]}', b"\x89HDF", embedded.MARK + b"[1"])
def test_any_other_file_stays_as_it_is(tmp_path, content):
    path = tmp_path / "weights.h5"
    path.write_bytes(content)
    embedded.add(path, SETTINGS)
    assert path.read_bytes() == content and embedded.read(path) == {}


def test_settings_that_are_too_long_are_left_out_with_a_warning(tmp_path, capsys):
    path = tmp_path / "weights.pth"
    zipfile.ZipFile(path, "w").close()
    embedded.add(path, {"words": "x" * 70_000})
    assert embedded.read(path) == {} and "--config_path" in capsys.readouterr().err


def test_no_path_and_nothing_that_differs_between_restarts_is_carried():
    carried = SegmentationConfig().for_weights_file().keys()
    assert carried >= {"num_classes", "decoder_channels", "scale", "pixel_range", "class_names"}
    assert not carried & {"data_url", "image_dir", "imagenet_file", "num_workers", "epoch_size", "lr"}
