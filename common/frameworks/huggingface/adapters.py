"""A PEFT model. What it exports is not its training state, so a checkpoint has both.

The training state is each tensor that training has changed, by its name. One that the export holds unchanged is
stored only there.
"""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from common import files
from common.errors import UserError
from common.frameworks.torch.digests import digests_of
from common.frameworks.torch.frozen import Frozen
from common.frameworks.torch.weights_files import read

STATE_FILE, EXPORT_FILE, CONFIG_FILE = (
    "training_state.pth",
    "adapter_model.safetensors",
    "adapter_config.json",
)
EARLIER_FILE = "outside_adapter.pth"  # of a checkpoint that has no STATE_FILE
DEFAULT = "default"
# These first weights change the base model, in a way that loading the adapter does not repeat.
CHANGE_THE_BASE = ("pissa_niter", "corda", "loftq", "lora_ga")


class Adapter:
    def __init__(self, model: Any) -> None:
        self.model, self._frozen = model, Frozen(model)
        # A new head's first weights stay in the model as an `original_module`, which is random and unused.
        used = [v for name, v in self._frozen.first_digests.items() if "original_module" not in name]
        self.base_model = files.digest(ascii(used).encode())[:16]

    def check_export(self) -> None:
        if len(active := self._active()) != 1:
            raise UserError(
                f"the adapters {active} are active together, and a published folder opens with one: "
                "train one at a time."
            )
        try:
            with tempfile.TemporaryDirectory() as folder:
                self.model.save_pretrained(folder)
        except Exception as error:  # each method fails in its own way
            raise UserError(f"PEFT cannot save this adapter ({error!r}): use another method.") from None

    def complete(self, folder: Path) -> None:
        """Trainer has exported the adapter into this folder."""
        changed = self._frozen.without(self._frozen.unchanged())
        changed = {name: each.detach().cpu() for name, each in changed.items() if torch.is_tensor(each)}
        self._sort_sets(folder)
        self._complete_export(folder, changed)
        exported: dict[str, tuple[torch.Tensor, list[str]]] = {}
        for path in sorted(folder.rglob(EXPORT_FILE)):
            tensors, file = load_file(path), path.relative_to(folder).as_posix()
            exported |= {digest: (tensors[key], [file, key]) for key, digest in digests_of(tensors).items()}
        places = {
            name: exported[digest][1]
            for name, digest in digests_of(changed).items()
            if digest in exported and torch.equal(exported[digest][0].flatten(), changed[name].flatten())
        }
        rest = {name: each.clone() for name, each in changed.items() if name not in places}
        torch.save({"places": places, "rest": rest}, folder / STATE_FILE)

    def load(self, as_trainer_does: Callable[[str], None], folder: Path) -> None:
        if not (folder / STATE_FILE).exists():
            self._load_export(as_trainer_does, folder)
            return
        stored = read(folder / STATE_FILE)
        exports = {path.relative_to(folder).as_posix(): load_file(path) for path in _exports_in(folder)}
        tensors = {name: exports[file][key] for name, (file, key) in stored["places"].items()} | stored[
            "rest"
        ]
        own = self.model.state_dict()
        for name, tensor in tensors.items():
            if name not in own or own[name].numel() != tensor.numel():
                raise UserError(f"the stored {name} does not fit this model: give it the same adapter.")
            own[name].copy_(tensor.reshape(own[name].shape))

    def _active(self) -> list[str]:
        active = self.model.active_adapters
        return list(active() if callable(active) else active)

    def _complete_export(self, folder: Path, changed: dict[str, torch.Tensor]) -> None:
        """PEFT loads any tensor of the base model that the file has, such as the statistics of BatchNorm."""
        (active,) = self._active()
        own = folder / active if (folder / active / EXPORT_FILE).exists() else folder
        config = json.loads((own / CONFIG_FILE).read_bytes())
        owners = {*self.model.peft_config, "prompt_encoder"}
        outside = {name: each for name, each in changed.items() if owners.isdisjoint(name.split("."))}
        if str(config.get("init_lora_weights")).startswith(CHANGE_THE_BASE):
            entries = self.model.state_dict()
            outside |= {name: entries[name].cpu() for name in entries if name.endswith(".base_layer.weight")}
            _write_config(own, config | {"init_lora_weights": True})
        prefix = "" if hasattr(self.model, "get_base_model") else "base_model.model."  # after `add_adapter`
        export = load_file(own / EXPORT_FILE)
        if added := {prefix + name: each for name, each in outside.items() if prefix + name not in export}:
            tensors = (export | added).items()
            copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors}
            save_file(copies, own / EXPORT_FILE, {"format": "pt"})
        if own != folder:  # the folder itself must open as the adapter that was trained
            for name in (EXPORT_FILE, CONFIG_FILE):
                if (folder / name).exists():
                    files.copy(folder / name, folder / DEFAULT / name)
                shutil.copyfile(own / name, folder / name)

    def _sort_sets(self, folder: Path) -> None:
        """PEFT writes a set in an order that differs between processes."""
        configs = [config.to_dict() for config in self.model.peft_config.values()]
        sets = {key for config in configs for key in config if isinstance(config[key], set)}
        for path in folder.rglob(CONFIG_FILE):
            config = json.loads(path.read_bytes())
            config |= {key: sorted(config[key]) for key in sets if isinstance(config.get(key), list)}
            _write_config(path.parent, config)

    def _load_export(self, as_trainer_does: Callable[[str], None], folder: Path) -> None:
        from peft import set_peft_model_state_dict

        if hasattr(self.model, "get_base_model"):
            as_trainer_does(str(folder))
        else:  # Trainer cannot resume a model that got its adapter from `add_adapter`
            stored = load_file(folder / EXPORT_FILE)
            entries = {name.removeprefix("base_model.model."): each for name, each in stored.items()}
            set_peft_model_state_dict(self.model, entries, self._active()[0])
        if (folder / EARLIER_FILE).exists():
            self.model.load_state_dict(read(folder / EARLIER_FILE), strict=False)


def adapter_of(model: nn.Module) -> Adapter | None:
    return Adapter(model) if hasattr(model, "peft_config") else None


def _exports_in(folder: Path) -> list[Path]:
    """Its subfolders may be links, which `rglob` does not follow."""
    return [*folder.glob(EXPORT_FILE), *folder.glob(f"*/{EXPORT_FILE}")]


def _write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
