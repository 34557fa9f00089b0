import re
from dataclasses import dataclass

import pytest
import yaml

from common.args import parse, to_yaml
from common.settings import Settings


@dataclass
class Config(Settings):
    epoch_size: int = 7
    sizes: tuple[int, ...] = (1, 2)
    title: str = "plain"


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as exit:
        parse(Config, [str(word) for word in argv])
    assert exit.value.code == 2
    return capsys.readouterr().err


def test_platform_spellings(capsys):
    flags = "--overwrite=False --ckpt_load_name= --lr= --device_target=cpu --rank 1"
    flags += " --model_url=s3:///b/k --new_flag=secret"
    cfg = parse(Config, flags.split())
    assert (cfg.overwrite, cfg.ckpt_load_name, cfg.lr, cfg.device_target) == (False, "", 0.01, "CPU")
    assert capsys.readouterr().err == "warning: ignoring the unknown flag --new_flag\n"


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
    cfg = parse(Config, ["--config_path", str(path), "--epoch_size", "9"])
    assert (cfg.lr, cfg.epoch_size, cfg.sizes, cfg.title) == (0.001, 9, (3, 4), "010 标题")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lr: 1\nepoch_sise: 2", "line 2: epoch_sise is no setting: did you mean epoch_size?"),
        ("lr: 1\nlr: 2", "set twice"),
        ("lr: [1", "not valid YAML"),
        ("- 1", "no settings"),
        ("lr: &a [*a]", "nested"),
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


def test_help_groups_flags_and_shows_defaults(capsys):
    with pytest.raises(SystemExit):
        parse(Config, ["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "saving and stopping:" in text and "The number of epochs to train. Default: 7." in text
    first_group = text.partition("the flags that most people need:")[2].partition("data and results:")[0]
    assert len(re.findall(r"--\w+ (?:TEXT|N|X|train\|)", first_group)) == 10
