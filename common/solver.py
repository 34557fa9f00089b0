"""The PyTorch Solver: forward, loss, backward and checkpoint files, for anyone's own loop."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import files
from common.frameworks.torch import State, devices
from common.frameworks.torch.weights_files import load_fitting, portable, read, unwrap
from common.report import log
from common.storage import is_url, open_store

Criterion = Callable[[Tensor, Tensor], Tensor]
BEST_FILE = State.best_file


class Solver:
    """For classification and segmentation.

    `amp` turns mixed precision on: bfloat16 where the device has it, else float16 with a dynamic loss scale.
    The optimizer steps at every `accumulate`-th call of `backward`, with the mean gradient,
    which is first scaled down to a norm of `clip_norm` if that is not 0.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device | str,
        *,
        amp: bool = False,
        accumulate: int = 1,
        clip_norm: float = 0,
    ) -> None:
        if accumulate < 1:
            raise ValueError(f"accumulate is {accumulate}: make it at least 1")
        self.model = model.to(device)
        # Where it really went: Huawei's transfer_to_npu takes "cuda" to mean an NPU.
        self.device = next((p.device for p in model.parameters()), torch.device(device))
        self.amp, self.accumulate, self.clip_norm = amp, accumulate, clip_norm
        self.dtype = devices.low_precision(self.device) if amp else torch.float32
        self.scaler = devices.grad_scaler(self.device) if self.dtype == torch.float16 else None
        self._pending = 0  # backward passes since the last step
        self._has_warned = False

    def forward(self, images: Tensor) -> Tensor:
        # DDP need only average on the pass that ends in a step, and decides that in its forward.
        is_partial = self._pending + 1 < self.accumulate and hasattr(self.model, "no_sync")
        precision = torch.autocast(self.device.type, self.dtype) if self.amp else nullcontext()
        with self.model.no_sync() if is_partial else nullcontext(), precision:
            predicts = self.model(devices.to_device(images, self.device))
        return predicts.float() if self.amp and isinstance(predicts, Tensor) else predicts

    def cal_loss(self, predicts: Tensor, targets: Tensor, criterion: Criterion) -> Tensor:
        return criterion(predicts, devices.to_device(targets, self.device))

    def cal_loss_cutmix(
        self, predicts: Tensor, targets_a: Tensor, targets_b: Tensor, lam: float, criterion: Criterion
    ) -> Tensor:
        loss_a, loss_b = (self.cal_loss(predicts, targets, criterion) for targets in (targets_a, targets_b))
        return lam * loss_a + (1 - lam) * loss_b

    def backward(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> bool:
        """Add this loss's gradient. Once enough are added, step, zero them and return True."""
        loss = loss / self.accumulate if self.accumulate > 1 else loss
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        self._pending = (self._pending + 1) % self.accumulate
        if self._pending:
            return False
        if self.clip_norm:
            if self.scaler:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
        if self.scaler:
            self.scaler.step(optimizer)
            self.scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        return True

    backword = backward

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, and the number of backward passes since the last step."""
        scale = self.scaler.state_dict() if self.scaler else {}
        return {**scale, "pending": self._pending} if self._pending else scale

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        scale = dict(state)
        self._pending = scale.pop("pending", 0)
        if self.scaler:  # that of another kind of device may have stored fewer keys, or none
            self.scaler.load_state_dict(self.scaler.state_dict() | scale)

    def save_checkpoint(self, save_path: str | Path, state: Mapping[str, Any], is_best: bool) -> None:
        """Write `state`, and if it is the best a copy named model_best.pth. Both are complete on return."""
        path = Path(save_path)
        with files.replacing(path) as temporary, temporary.open("wb") as file:
            torch.save(portable(state), file)
        if is_best and path.name != BEST_FILE:
            files.copy(path, path.with_name(BEST_FILE))

    def save_checkpoint_online(
        self,
        save_path: str | Path,
        state: Mapping[str, Any],
        is_best: bool,
        bucket_name: str | Path,
        model_snapshots_name: str,
        serving_dir: str | Path = "../online-service/model",
    ) -> None:
        """Save, then upload to `bucket_name`/`model_snapshots_name`: a URL, a folder's path or a bucket.

        The checkpoint goes there, and the `events*` files beside it go to its `model` folder.
        When it is the best, so do the weights and all of `serving_dir`.
        """
        path, serving, bucket = Path(save_path), Path(serving_dir), str(bucket_name)
        self.save_checkpoint(path, state, is_best)
        is_bare_name = not is_url(bucket) and os.sep not in bucket and not os.path.isdir(bucket)
        store = open_store(f"s3://{bucket}" if is_bare_name else bucket)
        sources = {path.name: path}
        sources |= {
            f"model/{file.name}": file for file in sorted(path.parent.glob("events*")) if file.is_file()
        }
        if is_best:
            sources |= {
                f"model/{file.relative_to(serving).as_posix()}": file for file in files.visible_files(serving)
            }
            sources[f"model/{BEST_FILE}"] = path.with_name(BEST_FILE)
            if not serving.is_dir() and not self._has_warned:
                log.warning(
                    f"there is no serving folder at {serving}, so only the weights are sent: set serving_dir"
                )
                self._has_warned = True
        for key, source in sources.items():
            store.put(source, f"{model_snapshots_name.strip('/')}/{key}")

    def load_checkpoint(self, load_path: str | Path) -> nn.Module:
        """Load the file's `state_dict` entry into the model, and return the model."""
        path = Path(load_path)
        load_fitting(unwrap(self.model), path, read(path), partial=False)
        return self.model


def cutmix(
    images: Tensor, targets: Tensor, random: np.random.Generator, alpha: float = 1.0
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Paste one box from another image of the batch into each. Returns images, targets a and b, and lam.

    Masks are pasted as the images are: then both targets are the mixed masks.
    """
    height, width = images.shape[-2:]
    side = math.sqrt(1 - random.beta(alpha, alpha))
    spans = []
    for length in (height, width):
        centre, reach = int(random.integers(length)), int(length * side) // 2
        spans.append(slice(max(centre - reach, 0), min(centre + reach, length)))
    rows, columns = spans
    partners = torch.from_numpy(random.permutation(len(images)))

    def paste(batch: Tensor) -> Tensor:
        mixed = batch.clone()
        mixed[..., rows, columns] = batch[..., rows, columns][partners]
        return mixed

    lam = 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width)
    if targets.dim() > 2:
        masks = paste(targets)
        return paste(images), masks, masks, lam
    return paste(images), targets, targets[partners], lam
