"""The tensors of a model that training leaves as the script made them, and that a checkpoint can do without."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from common.errors import UserError
from common.frameworks.torch.digests import digests_of
from common.frameworks.torch.weights_files import shapes_of
from common.report import log

KEY = "frozen_digests"  # beside a "state_dict": the digests of what it leaves out
WORTH_SAYING_BYTES = 10e6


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


def completed(model: Any, content: Any) -> Any:
    """A weights file's content, with the model's own tensors for those that it leaves out."""
    if not (isinstance(content, dict) and content.get(KEY)):
        return content
    own = {name: entry for name, entry in model.state_dict().items() if name in content[KEY]}
    digests = digests_of(own)
    if name := next((name for name in content[KEY] if digests.get(name) != content[KEY][name]), None):
        raise UserError(
            f"this checkpoint was trained on another base model, since the frozen {name} differs: load the "
            "same weights before State is made, and seed any that are random. Or choose another --ckpt_save_name."
        )
    return {**content, "state_dict": {**own, **content["state_dict"]}}


def suggest_leaving_out(models: Iterable[nn.Module]) -> None:
    lazy = nn.parameter.UninitializedTensorMixin
    parameters = [each for model in models for each in model.parameters() if not isinstance(each, lazy)]
    fixed = sum(each.numel() * each.element_size() for each in parameters if not each.requires_grad)
    trained = sum(each.numel() * each.element_size() for each in parameters if each.requires_grad)
    if fixed > max(3 * trained, WORTH_SAYING_BYTES):  # an optimizer stores up to two more values for each
        log.info(
            f"{fixed / 1e6:.0f} MB of each checkpoint is frozen: State(..., trainable_only=True) leaves it out."
        )
