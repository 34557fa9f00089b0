"""A PEFT model, of which Trainer saves only the adapter."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from common import files
from common.frameworks.torch.frozen import Frozen
from common.frameworks.torch.weights_files import read

REST_FILE = "outside_adapter.pth"


class Adapter:
    def __init__(self, model: nn.Module) -> None:
        self.model, self._frozen = model, Frozen(model)
        # A new head's first weights stay in the model as an `original_module`, which is random and unused.
        used = [v for name, v in self._frozen.first_digests.items() if "original_module" not in name]
        self.base_model = files.digest(ascii(used).encode())[:16]

    def complete(self, folder: Path) -> None:
        """Add what training has changed outside the adapter, such as the statistics of BatchNorm."""
        from peft import get_peft_model_state_dict

        saved = {
            tensor.data_ptr()
            for name in self.model.peft_config
            for tensor in get_peft_model_state_dict(
                self.model, None, name, save_embedding_layers=False
            ).values()
        }
        changed = self._frozen.without(self._frozen.unchanged())
        if rest := {k: v for k, v in changed.items() if torch.is_tensor(v) and v.data_ptr() not in saved}:
            torch.save(rest, folder / REST_FILE)
        # PEFT writes a set in an order that differs between processes.
        configs = [config.to_dict() for config in self.model.peft_config.values()]
        sets = {key for config in configs for key in config if isinstance(config[key], set)}
        for path in folder.rglob("adapter_config.json"):
            config = json.loads(path.read_bytes())
            config |= {key: sorted(config[key]) for key in sets if isinstance(config.get(key), list)}
            path.write_text(json.dumps(config, indent=2), encoding="utf-8")

    def load(self, as_trainer_does: Callable[[str], None], folder: Path) -> None:
        from peft import PeftMixedModel, PeftModel, set_peft_model_state_dict

        if isinstance(self.model, (PeftModel, PeftMixedModel)):
            as_trainer_does(str(folder))
        else:  # Trainer cannot resume a model that got its adapter from `add_adapter`
            stored = load_file(folder / "adapter_model.safetensors")
            entries = {name.removeprefix("base_model.model."): each for name, each in stored.items()}
            set_peft_model_state_dict(self.model, entries, self.model.active_adapters()[0])
        if (folder / REST_FILE).exists():
            self.model.load_state_dict(read(folder / REST_FILE), strict=False)
