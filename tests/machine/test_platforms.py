"""Qizhi through the real c2net, and ModelArts."""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness.platforms import on_qizhi
from tests.harness.support import DOUBLES, ROOT, Machine, assert_survives_kills

MODES = pytest.mark.parametrize("mode", ["MOUNT", "MOXING"])


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "given/Toy"
    (folder / "train").mkdir(parents=True)
    (folder / "train/seed").write_text("0")
    return folder


@pytest.fixture
def zipped(data):
    shutil.make_archive(data, "zip", data)
    return data.with_suffix(".zip")


@pytest.fixture
def toy(toy):
    toy.flags = ["--noise", 0.2]  # as on the sample, so that the runs can be compared
    return toy


@MODES
def test_qizhi_job_survives_kills(toy, moxing, zipped, unbroken, mode):
    toy.flags += ["--save_every_steps", 1, "--pause", 0.08, "--grampus_code_file_name=x.zip"]
    assert_survives_kills(toy.trial(*on_qizhi(toy, mode, moxing, zipped)), unbroken)


@MODES
def test_chinese_names_in_a_zip_file_from_windows(toy, moxing, data, mode):
    (data / "XXXX.txt").write_text("notes")
    zipped = Path(shutil.make_archive(data, "zip", data))
    zipped.write_bytes(zipped.read_bytes().replace(b"XXXX", "说明".encode("gbk")))
    on_qizhi(toy, mode, moxing, zipped)
    toy.run("--stop_after_steps", 1)
    assert [path.name for path in (toy.folder / "disk/dataset").rglob("*.txt")] == ["说明.txt"]


def test_reuse_last_result(toy, tmp_path, moxing, data, unbroken):
    on_qizhi(toy, "MOXING", moxing, data)
    toy.run("--ckpt_save_name", "prev", "--stop_after_steps", 13)
    shutil.rmtree(tmp_path / "disk")
    toy.store = shutil.copytree(
        toy.store, moxing / "bucket/job2", ignore=shutil.ignore_patterns("*.txt", "*README")
    )
    toy.env["OUTPUT_URL"] = "s3:///bucket/job2/"
    toy.run("--ckpt_load_name", "prev")
    assert toy.outcome() == unbroken


@MODES
@pytest.mark.parametrize("is_zipped", [False, True])
def test_run_selected_as_a_pretrained_model(toy, tmp_path, moxing, data, unbroken, mode, is_zipped):
    earlier = Machine(tmp_path / "earlier")
    earlier.run("--ckpt_save_name", "prev", "--stop_after_steps", 13)
    if is_zipped:
        shutil.make_archive(earlier.store, "zip", earlier.store)
        toy.env["PRETRAIN_MODEL_NEED_UNZIP"] = "true"
    on_qizhi(toy, mode, moxing, data, earlier.store.with_suffix(".zip" if is_zipped else ""))
    toy.run("--ckpt_load_name", "prev")
    assert toy.outcome() == unbroken


def test_file_given_as_ckpt_url(toy, moxing, data):
    on_qizhi(toy, "MOXING", moxing, data)
    (moxing / "bucket/prev.ckpt").write_text('{"w": [1, 1, 1]}')
    toy.flags.append("--ckpt_url=s3:///bucket/prev.ckpt")
    assert "Loaded 1 of 1" in toy.run("--ckpt_save_name", "a")
    assert "a weights file with no run" in toy.run("--ckpt_save_name", "b", "--ckpt_load_name", "prev")
    assert toy.rows("a") == toy.rows("b")


def test_selected_file_is_found_by_its_name(toy, tmp_path, moxing, data):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/w.ckpt").write_text('{"w": [1, 1, 1]}')
    on_qizhi(toy, "MOUNT", moxing, data, tmp_path / "model")
    assert "Loaded 1 of 1" in toy.run("--pretrained", "w.ckpt")


def test_transfer_that_c2net_gave_up_on(toy, tmp_path, moxing, zipped, unbroken):
    on_qizhi(toy, "MOXING", moxing, zipped)
    toy.flags += ["--store_timeout_seconds", 1]
    (tmp_path / "faults.json").write_text(json.dumps({"fail_on": "Toy.zip"}))
    assert "Toy.zip" in toy.run(status=1)
    (tmp_path / "faults.json").write_text(json.dumps({"fail_on": "s3:///bucket/inputs"}))  # c2net's spelling
    assert "fetched directly" in toy.run()
    assert toy.outcome() == unbroken


@MODES
def test_corrupt_archive_is_named_at_every_start(toy, moxing, zipped, mode):
    zipped.write_bytes(zipped.read_bytes()[:60])
    on_qizhi(toy, mode, moxing, zipped)
    for _ in range(2):
        assert "Toy.zip" in toy.run(status=2)


@MODES
def test_qizhi_job_with_no_data_is_an_error(toy, moxing, mode):
    on_qizhi(toy, mode, moxing)
    assert "select a data set" in toy.run(status=2)


def test_moxing_job_without_moxing_is_an_error(toy, moxing, data):
    on_qizhi(toy, "MOXING", moxing, data)
    toy.env |= {"PYTHONPATH": str(ROOT), "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    toy.env |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    assert "Starting" not in toy.run(status=1)


def test_modelarts_job_with_no_output_does_not_train(toy, tmp_path, data, unbroken):
    toy.places = ["--output_dir", toy.local]
    toy.env |= {"MA_JOB_DIR": str(tmp_path), "data_url": str(data)}
    assert "add an output named train_url" in toy.run(status=2) and not toy.local.exists()
    toy.run("--train_url", toy.store)
    assert toy.outcome() == unbroken
    toy.flags = []
    assert "val_loss" in toy.run("--mode", "eval", "--pretrained", toy.store / "checkpoint.ckpt")


def test_qizhi_job_with_no_output_does_not_train(toy, tmp_path, moxing, data, unbroken):
    on_qizhi(toy, "MOXING", moxing, data)
    url, toy.env["OUTPUT_URL"] = toy.env["OUTPUT_URL"], ""
    assert "OUTPUT_URL is not set" in toy.run(status=2) and not (tmp_path / "disk").exists()
    toy.run(f"--model_url={url}")
    assert toy.outcome() == unbroken


def test_all_the_flags_that_qizhi_adds(toy, moxing, data, unbroken):
    on_qizhi(toy, "MOXING", moxing, data)
    output, datasets = toy.env["OUTPUT_URL"], toy.env["DATASET_URL"]
    flags = [f"--{name}={output}" for name in ("train_url", "result_url", "model_url")]
    flags += ["--data_url=s3:///bucket/inputs/Toy", f"--multi_data_url={datasets}", "--pretrain_url=[]"]
    flags += ["--ckpt_url=", "--grampus_code_file_name=x.zip", "--grampus_code_url=s3:///bucket/x.zip"]
    flags += ["--device_target=CPU", "--init_method=tcp://127.0.0.1:6666", "--rank=0", "--world_size=1"]
    assert "unknown flag" not in toy.run(*flags)
    assert toy.outcome() == unbroken


def test_modelarts_synced_folder_keeps_checkpoints_and_takes_any_order(toy, tmp_path, data, unbroken):
    toy.places = []
    toy.env |= {"MA_JOB_DIR": str(tmp_path), "train_url": str(toy.store)}
    assert "has no data" in toy.run(status=2)
    toy.env["data_url"] = str(data)
    toy.run("--save_every_steps", 2, "--die_at", 14, status=-9)
    assert len(toy.checkpoints()) == 6  # the sync has not had its minutes
    for folder, late in zip(toy.checkpoints()[-3:], ("rest.json", "manifest.json", "weights.ckpt")):
        (folder / late).unlink()
    assert "from step 6" in toy.run()
    assert toy.outcome() == unbroken


def test_modelarts_old_style_urls(toy, tmp_path, moxing, data, unbroken):
    shutil.copytree(data, moxing / "bucket/data")
    toy.store, toy.places = (
        moxing / "bucket/out",
        ["--data_url=s3://bucket/data/", "--train_url=s3://bucket/out/"],
    )
    toy.env |= {"MA_JOB_DIR": str(tmp_path), "PYTHONPATH": f"{ROOT}:{DOUBLES}"}
    toy.run("--die_at", 14, status=-9)
    assert "from step 10" in toy.run()  # in the same container
    assert toy.outcome() == unbroken


def test_pip_requirements_leave_the_image_alone():
    lines = [
        line for line in (ROOT / "pip-requirements.txt").read_text().splitlines() if line[:1] not in ("", "#")
    ]
    assert lines and not [
        line
        for line in lines
        if line.startswith(("mindspore", "torch", "tensorflow", "keras", "numpy", "moxing", "matplotlib"))
    ]


def test_c2net_has_a_deadline_on_one_device(toy, tmp_path, moxing, data):
    on_qizhi(toy, "MOXING", moxing, data)
    (tmp_path / "faults.json").write_text(json.dumps({"hang_once": True}))
    assert "raise --prepare_minutes" in toy.run("--prepare_minutes", 0.01, status=1)


def test_short_epochs_in_a_synced_folder_save_only_when_they_are_the_best(toy, tmp_path, data):
    toy.places = []
    toy.env |= {"MA_JOB_DIR": str(tmp_path), "train_url": str(toy.store), "data_url": str(data)}
    toy.run("--epoch_size", 6, "--val_losses", "2,1,3,3,3,3")
    assert [each.record.epoch for each in toy.trial().checkpoints()] == [6, 2, 1] and len(toy.rows()) == 6
