"""A maker's plug-in for PyTorch, registered through PyTorch's own calls. No tensor can live on its card."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch


class NpuScaler:
    """As torch_npu's npu/amp/grad_scaler.py: its state has one more key, which it insists on."""

    def __init__(self):
        self.state = {"scale": 65536.0, "growth_factor": 2.0, "_growth_tracker": 0, "dynamic": True}

    def is_enabled(self):
        return True

    def unscale_(self, optimizer):
        raise NotImplementedError

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = {key: state[key] for key in self.state}


def register(kind, name, calls):
    card = ModuleType(f"torch.{kind}")
    card.is_available, card.device_count = lambda: True, lambda: 1
    card.get_device_name, card.is_bf16_supported = lambda device: name, lambda: False
    card.set_device = lambda device: calls.append(str(device))
    card.set_compile_mode = lambda **mode: calls.append(mode)
    card.manual_seed_all, card._is_in_bad_fork = lambda seed: calls.append("seeded"), lambda: False
    card.amp = SimpleNamespace(GradScaler=NpuScaler)
    torch.utils.rename_privateuse1_backend(kind)
    torch._register_device_module(kind, card)
    torch.distributed.Backend.register_backend(f"{kind}_ccl", lambda *_: None, devices=[kind])


def install(package, kind, name):
    """The card appears when the package is imported. Returns a list of what the card is then asked to do."""
    calls = []
    loader = SimpleNamespace(create_module=lambda _: None, exec_module=lambda _: register(kind, name, calls))
    finder = SimpleNamespace(
        find_spec=lambda wanted, *_: ModuleSpec(wanted, loader) if wanted == package else None
    )
    sys.meta_path.append(finder)
    return calls


def pose_as_cuda():
    """As torch_npu's contrib/transfer_to_npu.py."""
    torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda device=None: None
    torch.Tensor.is_cuda = True


class Network(torch.nn.Module):
    """It notes where it is sent. As on an NPU, it refuses channels_last."""

    place = "cpu"

    def to(self, device=None, memory_format=None):
        if memory_format:
            raise RuntimeError("Only contiguous_format or preserve_format is supported.")
        self.place = str(device).replace("cuda", "npu")
        return self

    def parameters(self):
        return iter([SimpleNamespace(device=torch.device(self.place))])
