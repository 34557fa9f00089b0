"""The tensors of a model that training leaves as the script made them, and that a checkpoint can do without."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from common.frameworks.torch.digests import digests_of
from common.frameworks.torch.weights_files import shapes_of


class Frozen:
    """It goes by content, since a script may change a tensor that needs no gradient, as an average is changed."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.first_digests = digests_of(self.tensors())

    def tensors(self) -> dict[str, torch.Tensor]:
        entries = self.model.state_dict(keep_vars=True)
        return {name: entries[name] for name in shapes_of(entries) if not entries[name].requires_grad}

    def unchanged(self) -> dict[str, str]:
        """The digests of those tensors that are still as they were."""
        now = digests_of(self.tensors())
        return {name: digest for name, digest in now.items() if digest == self.first_digests.get(name)}

    def without(self, unchanged: Mapping[str, str]) -> dict[str, Any]:
        """The rest of the model's `state_dict`."""
        return {name: entry for name, entry in self.model.state_dict().items() if name not in unchanged}
