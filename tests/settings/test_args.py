import re
import sys
from dataclasses import dataclass

import pytest
import yaml

from common.args import parse, to_yaml, with_defaults
from common.settings import Settings, setting
from config import DBNetConfig, SegmentationConfig
from tests.harness.support import snapshot


@dataclass
class Config(Settings):
    epoch_size: int = 7
    sizes: tuple[int, ...] = (1, 2)
    title: str = "plain"
    beams: int = setting(1, "", "free", modes=("eval", "predict"))


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as exit:
        parse(Config, [str(word) for word in argv])
    assert exit.value.code == 2
    return capsys.readouterr().err


def test_platform_spellings(capsys, monkeypatch):
    monkeypatch.setenv("MA_JOB_DIR", "job")
    flags = "--overwrite=False --ckpt_load_name= --lr= --device_target=cpu --rank 1"
    flags += " --model_url=s3:///b/k --new_flag=secret"
    cfg = parse(Config, flags.split())
    assert (cfg.overwrite, cfg.ckpt_load_name, cfg.lr, cfg.device_target) == (False, "", 0.01, "CPU")
    assert capsys.readouterr().err == "warning: ignoring the unknown flag --new_flag\n"


@pytest.mark.parametrize("platform", ["", "MA_JOB_DIR", "DATA_DOWNLOAD_METHOD"])
@pytest.mark.parametrize(
    ("flag", "meant"),
    [
        ("--data_dir", "--data_url"),
        ("--data-path", "--data_url"),
        ("--learning_rate", "--lr"),
        ("--learing_rate", "--lr"),
        ("--epochs", "--epoch_size"),
        ("--bs", "--batch_size"),
        ("--save_dir", "--output_dir"),
        ("--ckpt_path", "--pretrained"),
        ("--eval", "--mode"),
        ("--titel", "--title"),
    ],
)
def test_a_mistyped_flag_is_refused_everywhere(capsys, monkeypatch, platform, flag, meant):
    if platform:
        monkeypatch.setenv(platform, "MOUNT")
    message = refusal(capsys, f"{flag}=hush")
    assert f"did you mean {meant}?" in message and "hush" not in message


@pytest.mark.parametrize(
    "flag",
    [
        "model_url",
        "multi_data_url",
        "output_url",
        "pretrain_url",
        "result_url",
        "grampus_code_url",
        "grampus_code_file_name",
        "job_name",
        "task_index",
        "ps_hosts",
        "worker_hosts",
        "rank_size",
        "log_url",
    ],
)
def test_other_flags_pass_only_on_a_platform(capsys, monkeypatch, flag):
    assert f"there is no flag --{flag}" in refusal(capsys, f"--{flag}", "x")
    monkeypatch.setenv("DATA_DOWNLOAD_METHOD", "MOXING")
    assert parse(Config, [f"--{flag}", "x", "--lr", "2"]).lr == 2


@pytest.mark.parametrize("platform", ["", "MA_JOB_DIR"])
@pytest.mark.parametrize(
    "flags",
    [
        # PyTorch's ImageNet example
        "-a=encoder -j=num_workers -b=batch_size --learning-rate=lr --resume=ckpt_load_name -e=mode",
        # torchvision's segmentation reference
        "--data-path=data_url --model=encoder --wd=weight_decay --device=device_target --amp=mix_precision",
        # mindcv
        "--dataset=data_url --ckpt_save_dir=output_dir --val_interval=eval_every -c=config_path",
    ],
)
def test_the_flags_of_public_scripts_are_translated(capsys, monkeypatch, platform, flags):
    if platform:
        monkeypatch.setenv(platform, "job")
    for flag, meant in (pair.split("=") for pair in flags.split()):
        with pytest.raises(SystemExit, match="2"):
            parse(SegmentationConfig, [flag, "1"])
        assert f"did you mean --{meant}?" in capsys.readouterr().err


def test_a_flag_that_means_none_of_ours_gets_no_false_promise(capsys):
    for flag in ("--workers", "--weight-decay", "--dist-url"):
        assert "did you mean" not in refusal(capsys, flag, "1")


def test_a_mistyped_flag_stops_the_job_before_it_writes(toy):
    assert "did you mean --data_url?" in toy.run("--data_dir", "mnist", status=2)
    assert not list(toy.folder.iterdir())


def test_a_launchers_flags_pass_off_the_platforms():
    flags = "--local-rank=1 --local_rank 1 --rank 1 --world_size 2 --init_method tcp://127.0.0.1:1"
    assert parse(Config, flags.split()).platform_flags["world_size"] == "2"


@pytest.mark.parametrize(
    ("command", "lr"),
    [
        ("/lib/ipykernel_launcher.py -f kernel.json", 0.01),
        ("/lib/colab_kernel_launcher.py --f=kernel.json --lr 2", 2),
        ("/bin/pytest -q -p no:xdist tests", 0.01),
        ("/lib/pytest/__main__.py --lf", 0.01),
        ("train.py --lr 2", 2),
    ],
)
def test_the_command_line_of_a_notebook_or_a_test_runner(monkeypatch, command, lr):
    monkeypatch.setattr(sys, "argv", command.split())
    cfg = parse(Config)
    assert (cfg.lr, cfg.pretrained) == (lr, "")


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--input digits", "--mode predict"),
        ("--input digits --mode eval", "--mode predict"),
        ("--weights best", "--mode eval"),
        ("--split test --mode export", "--mode eval"),
        ("--beams 3", "--mode eval or --mode predict"),
    ],
)
def test_a_flag_that_the_mode_does_not_use(capsys, flags, meant):
    assert f"give {meant}" in refusal(capsys, *flags.split())


def test_a_forgotten_mode_changes_no_file(toy):
    toy.run("--epoch_size", 1)
    before = snapshot(toy.folder)
    assert "--mode predict" in toy.run("--ckpt_load_name", "checkpoint", "--input", "digits", status=2)
    assert snapshot(toy.folder) == before


def test_flags_that_betray_no_other_mode(tmp_path):
    assert (
        parse(Config, ["--mode", "eval", "--lr", "1", "--overwrite", "true", "--stop_after_steps", "3"]).mode
        == "eval"
    )
    assert parse(Config, ["--input=", "--weights="]).weights == "best"  # a platform's blank fields
    (tmp_path / "c.yaml").write_text("beams: 3\ninput: digits\n")
    assert parse(Config, ["--config_path", str(tmp_path / "c.yaml")]).beams == 3
    assert parse(with_defaults(input=""), ["--input", "digits"]).input == "digits"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--ckpt_laod_name x", "--ckpt_load_name"),
        ("--epoch 3", "--epoch_size"),
        ("--batch-size 3", "--batch_size"),
        ("--overwrite maybe", "true or false"),
        ("--epoch_size 0", "at least 1"),
        ("--epoch_size 1.5", "whole number"),
        ("--lr nan", "a number"),
        ("--mode test", "train, eval, predict, export"),
        ("--ckpt_save_name a/b", "path separator"),
        ("--ckpt_load_name ..", "plain name"),
        ("epoch_size=3", "follows no flag"),
        ("--config_path absent.yaml", "absent.yaml"),
    ],
)
def test_bad_flags(capsys, flags, expected):
    assert expected in refusal(capsys, *flags.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_flags_beat_yaml_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "c.yaml"
    path.write_bytes(
        "# 配置\r\nlr: 1e-3\r\nepoch_size: 2\r\nsizes: [3, 4]\r\ntitle: 010 标题\r\n".encode(encoding)
    )
    named = [] if encoding.startswith("utf-8") else ["--text_encoding", encoding]
    cfg = parse(Config, ["--config_path", str(path), "--epoch_size", "9", *named])
    assert (cfg.lr, cfg.epoch_size, cfg.sizes, cfg.title) == (0.001, 9, (3, 4), "010 标题")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lr: 1\nepoch_sise: 2", "line 2: epoch_sise is no setting: did you mean epoch_size?"),
        ("lr: 1\nlr: 2", "set twice"),
        ("lr: [1", "not valid YAML"),
        ("- 1", "no settings"),
        ("lr: &a [*a]", "nested"),
        pytest.param(f"data_url: &a {'a' * 200_000}\ninput: [{'*a,' * 100}]", "aliases", id="aliases"),
        ("#" * 2_000_000, "limit of 1 MB"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_yaml(tmp_path, capsys, text, expected):
    (tmp_path / "c.yaml").write_text(text)
    message = refusal(capsys, "--config_path", tmp_path / "c.yaml")
    assert expected in message and "c.yaml" in message


def test_written_settings_read_back(tmp_path):
    values = Config(lr=1e-5, title='a: "b" #图 😀').of_kind("training", "free")
    (tmp_path / "c.yaml").write_text(to_yaml(values), encoding="utf-8")
    assert yaml.safe_load(to_yaml(values)) == values
    assert parse(Config, ["--config_path", str(tmp_path / "c.yaml")]).of_kind("training", "free") == values


def test_help_fits_two_screens(capsys):
    with pytest.raises(SystemExit):
        parse(DBNetConfig, ["--help"])
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 48 and "--help_all" in text and "--keep_last" not in text


def test_help_groups_flags_and_shows_defaults(capsys):
    with pytest.raises(SystemExit):
        parse(Config, ["--help_all"])
    text = " ".join(capsys.readouterr().out.split())
    assert "saving and stopping:" in text and "The number of epochs to train. Default: 7." in text
    first_group = text.partition("the flags that most people need:")[2].partition("data and results:")[0]
    assert len(re.findall(r"--\w+ (?:TEXT|N|X|train\|)", first_group)) == 10
