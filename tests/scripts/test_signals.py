"""After a SIGTERM, each script's resume is checked against steps that were thrown away."""

import shutil

import pytest

from tasks.captions import sample as captions
from tasks.segmentation import sample as masks
from tasks.text import sample as pages
from tests.harness.support import ROOT, Machine

SCRIPTS = {
    "train_lenet_ms.py": ("", None),
    "train_dbnet_ms.py": (
        "--imagenet false --inner_channels 16 --crop_size 64 --eval_size 64,96 --batch_size 2",
        lambda folder: pages.write(folder, {"train": 12, "val": 2}),
    ),
    "train_keras.py": (
        "--encoder resnet18 --imagenet false --image_size 32 --embedding_size 32 --hidden_size 32 --batch_size 2",
        lambda folder: captions.write(folder, 20),
    ),
    "train_torch_seg.py": (
        "--imagenet false --decoder_channels 16,16 --crop_size 64 --batch_size 2 --ema_decay 0.9",
        lambda folder: masks.write(folder, 14),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_resume_is_checked(tmp_path, script):
    flags, write_data = SCRIPTS[script]
    data = ["--data_url", write_data(tmp_path / "data")] if write_data else []
    machine = Machine(tmp_path, ROOT / script, ["--epoch_size", 1, *data, *flags.split()])
    machine.env["OMP_NUM_THREADS"] = "1"
    machine.launcher.append(ROOT / "tests/harness/terminated.py")
    machine.run(status=143)
    machine.launcher.pop()
    machine.wipe()
    said = machine.run()
    assert "matched the losses and the state" in said and "warning:" not in said, said
    assert machine.result()["exact"] and machine.result()["resumes"] == {"checked": 1, "unchecked": 0}
    shutil.rmtree(tmp_path)  # large checkpoints
