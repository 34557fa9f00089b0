"""PyTorch's files of weights, read without PyTorch."""

import os
import pickle

import numpy as np
import pytest
import torch
import torchvision

from common.errors import UserError
from common.frameworks import imagenet
from common.frameworks.imagenet import pth


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_arrays_equal_pytorchs(tmp_path, is_zip):
    whole = torch.arange(24.0).reshape(2, 3, 4)
    tensors = {
        "whole": whole,
        "view": whole[1, :, 1:].T,
        "half": whole.half(),
        "count": torch.tensor(7),
        "parameter": torch.nn.Parameter(whole + 1),
    }
    torch.save({"state_dict": tensors, "epoch": 3}, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    arrays = pth.read(tmp_path / "a.pth")
    assert arrays.keys() == tensors.keys()
    assert all(np.array_equal(arrays[name], tensor.detach()) for name, tensor in tensors.items())

    content = (tmp_path / "a.pth").read_bytes()
    (tmp_path / "a.pth").write_bytes(content[:-30])
    with pytest.raises(UserError, match=r"a\.pth is not a complete file"):
        pth.read(tmp_path / "a.pth")


def test_no_code_in_the_file_is_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a.pth").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(UserError, match="it holds a"):
        pth.read(tmp_path / "a.pth")
    assert not (tmp_path / "made").exists()


def test_torchvisions_resnet_gives_the_encoder_its_features(tmp_path):
    from common.frameworks.torch import load_timm
    from train_torch_seg import ResNet18

    theirs, ours, pixels = torchvision.models.resnet18().eval(), ResNet18().eval(), torch.rand(1, 3, 32, 32)
    torch.save(theirs.state_dict(), tmp_path / "resnet18-f37072fd.pth")
    load_timm(ours, imagenet.resnet("resnet18", str(tmp_path)))
    theirs.fc = torch.nn.Identity()
    assert torch.allclose(ours(pixels)[-1].flatten(1), theirs(pixels), atol=1e-5)
    with pytest.raises(UserError, match="does not hold a resnet50"):
        imagenet.resnet("resnet50", str(tmp_path / "resnet18-f37072fd.pth"))
