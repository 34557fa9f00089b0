"""Each script's defaults. Every field is also a flag and a YAML key.

The settings that all scripts share are in common/settings.py. Naming one here changes its default.
"""

from __future__ import annotations

from dataclasses import dataclass

from common.settings import Settings, setting


@dataclass
class LeNetConfig(Settings):
    epoch_size: int = 5
    batch_size: int = 32
    lr: float = 0.01
    momentum: float = setting(0.9, "the optimizer's momentum", low=0, high=1)
    hold: float = setting(0.7, "share of the steps at the full rate, before it falls to 0", low=0, high=1)
    steps_per_call: int = setting(
        10, "steps compiled into one graph; changes speed only", "free", low=1, high=100
    )
