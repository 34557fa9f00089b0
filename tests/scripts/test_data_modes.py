"""What the scripts do about their data, through the real command: check, skip, repair, score and remember."""

import base64
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from common.args import parse
from config import CaptionConfig, DBNetConfig, LeNetConfig, SegmentationConfig
from tasks.segmentation import sample
from tests.harness.serving import SERVE
from tests.harness.support import ROOT

RECIPE = "--epoch_size 1 --batch_size 2 --crop_size 64 --decoder_channels 8 --imagenet false --num_workers 0"


@pytest.fixture
def data(tmp_path):
    return sample.write(tmp_path / "data", 7)


@pytest.fixture
def user(forked, data, tmp_path):
    machine = forked("user", ROOT / "train_torch_seg.py", ["--data_url", data, *RECIPE.split()])
    machine.places = ["--train_url", machine.store]
    yield machine
    shutil.rmtree(tmp_path)  # checkpoints of 140 MB


def cut_short(path):
    path.write_bytes(path.read_bytes()[:2000])


def test_check_lists_every_problem_draws_a_sheet_and_makes_no_run(user, data):
    said = user.run("--mode", "check")
    assert "Images: 6 train, 1 val." in said and said.count("%") == 4 and "ready for training" in said
    (user.store / "checkpoint-check.jpg").unlink()

    cut_short(data / "images/0002.png")
    (data / "masks/0004.png").unlink()
    said = user.run("--mode", "check", status=2)
    assert "0002.png is not a readable image" in said and "0004.png has no mask" in said
    assert [path.name for path in user.store.glob("[!.]*")] == ["checkpoint-check.jpg"]
    assert "leaving out 2 bad items" in user.run("--mode", "check", "--skip_bad", "true")


@pytest.mark.long
def test_a_file_that_goes_bad_midway(user, data):
    user.run("--stop_after_steps", 1)
    assert "unchanged since this run checked them" in user.run("--stop_after_steps", 1)
    cut_short(data / "images/0002.png")
    assert "0002.png is not a readable image" in user.run(status=2)

    for kind in ("images", "masks"):
        (data / kind / "0002.png").unlink()
    assert "the same command with --ckpt_load_name checkpoint" in user.run(status=2)
    user.run("--ckpt_load_name", "checkpoint")
    result = user.result()
    assert (result["status"], result["exact"]) == ("finished", False)
    assert result["inexact_reason"] == "the data changed at step 2"


def test_eval_never_takes_training_images_for_new_data(user, data, tmp_path):
    user.run()
    user.flags = ["--mode", "eval", "--ckpt_load_name", "checkpoint"]
    assert "Scoring the val split: 1 items" in user.run("--split", "test")
    new = sample.write(tmp_path / "new", 12)  # it begins with the run's seven images
    assert "--split all" in user.run("--data_url", new, status=2)
    for path in new.glob("*/000[0-6].png"):
        path.unlink()
    assert "Scoring all of it: 5 items" in user.run("--data_url", new)
    (data / "notes.md").write_text("Seven pictures.")
    assert "--split all" in user.run(status=2)
    assert "Scoring all of it: 7 items" in user.run("--split", "all")


@pytest.mark.parametrize(
    ("config", "flags", "mode", "other_mode"),
    [
        (DBNetConfig, "--detections results.zip", "eval", "train"),
        (DBNetConfig, "--polygon true", "predict", "export"),
        (LeNetConfig, "--distortion 0.5", "check", "eval"),
        (SegmentationConfig, "--image_dir photos", "eval", "predict"),
        (CaptionConfig, "--captions token", "train", "export"),
    ],
)
def test_a_flag_is_refused_in_a_mode_that_does_not_use_it(capsys, config, flags, mode, other_mode):
    flag = flags.split()[0]
    assert flag[2:] in parse(config, [*flags.split(), "--mode", mode]).given
    with pytest.raises(SystemExit, match="2"):
        parse(config, [*flags.split(), "--mode", other_mode])
    assert f"does not use {flag}" in capsys.readouterr().err


def test_batch_norm_on_a_single_value_is_explained(forked, tmp_path):
    script = tmp_path / "script.py"
    lines = ["import torch", "from common.run import Run", "with Run():"]
    script.write_text("\n".join([*lines, "    torch.nn.BatchNorm2d(3)(torch.ones(1, 3, 1, 1))"]))
    assert "raise --batch_size" in forked("user", script).run(status=2)


@pytest.mark.long
def test_16_bit_images_are_scaled_alike_in_predict_onnx_and_the_package(user, data, tmp_path):
    import onnxruntime

    shutil.rmtree(data)
    for path in sorted((sample.write(data, 33) / "images").iterdir()):
        with Image.open(path) as image:
            values = 1000 + 12 * np.asarray(image.convert("L"), np.uint16)
        Image.fromarray(values).save(path)
    user.run("--lr", 0.003)
    user.flags = ["--ckpt_load_name", "checkpoint"]
    user.run("--mode", "predict", "--input", path)
    user.run("--mode", "export")

    predicted = np.asarray(Image.open(user.store / f"checkpoint-predictions/{path.stem}_mask.png"))
    with Image.open(user.store / f"checkpoint-predictions/{path.stem}_overlay.jpg") as overlay:
        assert np.asarray(overlay.crop((0, 0, 96, 96))).mean() > 40
    session = onnxruntime.InferenceSession(user.store / "checkpoint.onnx")
    (logits,) = session.run(None, {"pixels": np.broadcast_to(values, (1, 3, 96, 96)).astype(np.float32)})
    command = [sys.executable, "-I", "-c", SERVE, user.store / "checkpoint-package/model", path]
    reply = json.loads(subprocess.check_output(command, cwd=tmp_path))
    served = np.asarray(Image.open(io.BytesIO(base64.b64decode(reply["mask_png"]))))
    assert len(np.unique(predicted)) > 1
    assert np.mean(logits[0].argmax(0) == predicted) > 0.999 and np.mean(served == predicted) > 0.999


def test_an_edited_reader_scans_again(tmp_path):
    for package in ("common", "tasks"):
        shutil.copytree(ROOT / package, tmp_path / package)
    (tmp_path / "scans.py").write_text(
        "from common.tasks.scan import Scan\n"
        "Scan(remember=lambda paths, options, compute: print(options) or []).examine([], len, [])"
    )

    def key():
        return subprocess.check_output([sys.executable, "scans.py"], cwd=tmp_path)

    before = key()
    assert key() == before
    with (tmp_path / "tasks/segmentation/masks.py").open("a") as file:
        file.write("FEW_COLORS = 16\n")
    assert key() != before
