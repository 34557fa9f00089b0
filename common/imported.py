"""What the script has imported. A run needs this even if the script uses nothing of `common.frameworks`."""

import sys

FRAMEWORKS = ("mindspore", "torch", "tensorflow", "keras")


def versions(*modules: str) -> dict[str, str]:
    """The version of each of these modules that is in use."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in modules}
    return {name: str(version) for name, version in found.items() if version}


def has_process_group() -> bool:
    """Whether the script itself has connected its framework to the other ranks."""
    torch, mindspore = sys.modules.get("torch.distributed"), sys.modules.get("mindspore.communication")
    return bool((torch and torch.is_initialized()) or (mindspore and mindspore.GlobalComm.INITED))
