"""PyTorch's first format, a tar file. PyTorch no longer writes it, but it still reads it, and so checks ours."""

import io
import os
import pickle
import struct
import tarfile
from collections import OrderedDict

import numpy as np
import pytest
import torch

from common.errors import UserError
from common.frameworks.imagenet import pth


class Reduced:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return value.decode() if isinstance(value, bytes) else None


def write_tar(path, content):
    """In `content`, b"11" stands for a whole tensor, and b"12" for a transposed one in a part of its storage."""

    def pickled(*values):
        buffer = io.BytesIO()
        for value in values:
            Pickler(buffer, 2).dump(value)
        return buffer.getvalue()

    values = struct.pack("<q", 12) + np.arange(12, dtype="<f4").tobytes()
    members = {
        "sys_info": pickled({}),
        "pickle": pickled(content),
        "tensors": pickled(2, (11, 1, torch.FloatTensor))
        + struct.pack("<6q", 2, 3, 4, 4, 1, 0)
        + pickled((12, 2, torch.FloatTensor))
        + struct.pack("<6q", 2, 2, 3, 1, 2, 1),
        "storages": pickled(1, (1, "cpu", torch.FloatStorage)) + values + pickled([(2, 1, 0, 8)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, body in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(body)
            tar.addfile(member, io.BytesIO(body))


def test_arrays_equal_pytorchs(tmp_path):
    parameter = Reduced(torch.nn.Parameter, (), (b"11", None, None, True, False))
    content = OrderedDict(whole=b"11", view=b"12", old=parameter, new=Reduced(torch.nn.Parameter, (b"12",)))
    write_tar(tmp_path / "a.pth", content)
    arrays, tensors = pth.read(tmp_path / "a.pth"), torch.load(tmp_path / "a.pth", weights_only=False)
    assert list(arrays) == list(content) and arrays["view"].tolist() == [[1, 3, 5], [2, 4, 6]]
    assert all(np.array_equal(arrays[name], tensor.detach()) for name, tensor in tensors.items())

    (tmp_path / "a.pth").write_bytes((tmp_path / "a.pth").read_bytes()[:3600])
    with pytest.raises(UserError, match=r"a\.pth is not a complete file"):
        pth.read(tmp_path / "a.pth")


def test_no_code_in_the_file_is_run(tmp_path):
    write_tar(tmp_path / "a.pth", {"weight": Reduced(os.mkdir, (str(tmp_path / "made"),))})
    with pytest.raises(UserError, match="it holds a"):
        pth.read(tmp_path / "a.pth")
    assert not (tmp_path / "made").exists()
