"""Users' own state, metrics and settings."""

import argparse
import collections
import datetime
import fractions
import io
import json
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from common.args import parse
from common.errors import UserError
from common.frameworks.generic import plain
from common.run import Run
from common.settings import Settings
from common.solver import Solver
from tests.harness.launchers import run_two
from tests.harness.support import ROOT
from tests.programs.toy import Toy, ToyConfig
from tools import copy_common

Point = collections.namedtuple("Point", "x y")


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"Slotted({self.value})"


VALUES = [
    {1, 2},
    frozenset("a"),
    b"\0\xff",
    {(1, 2): [None, 1j], "__type__": 1},
    collections.deque([1], 3),
    collections.Counter([1, 1]),
    Point(1, (2, 3)),
    Slotted([1]),
    argparse.Namespace(a=range(3)),
    np.arange(6, dtype=np.uint16).reshape(2, 3),
    np.array(["a", "bc"]),
    np.array([{"a": 1}, None], object),
    np.float32(0.1),
    float("-inf"),
    Path("a/b"),
    fractions.Fraction(1, 3),
    datetime.datetime(2020, 1, 2, 3),
    datetime.timedelta(2, 3),
    torch.bfloat16,
    torch.device("cpu"),
    torch.Size([2, 3]),
    torch.arange(3),
]


def through_a_file(value, live=None):
    file = io.BytesIO()
    torch.save(plain.encode(value, lambda place, tensor: tensor), file)
    file.seek(0)
    return plain.decode(torch.load(file, weights_only=True), live)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_it_was(value):
    for found in (through_a_file(value), plain.from_json(json.loads(json.dumps(plain.to_json(value))), None)):
        assert (type(found), repr(found)) == (type(value), repr(value))


def test_generators_go_on_where_they_were():
    generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator()]

    def draw(each):
        return torch.rand(1, generator=each) if isinstance(each, torch.Generator) else each.random()

    list(map(draw, generators))
    copies = through_a_file(generators)
    assert list(map(draw, copies)) == list(map(draw, generators))


def test_code_and_library_classes_come_only_from_the_script():
    stored = {"call": print, "counts": collections.defaultdict(list, a=[1])}
    found = through_a_file(stored, {"call": len, "counts": collections.defaultdict(set)})
    assert found["call"] is len and found["counts"] == {"a": [1]} and found["counts"]["b"] == set()
    with pytest.raises(UserError, match="subprocess:Popen"):
        plain.decode({plain.TYPE: "object", "value": ["subprocess:Popen", {}]}, None)
    with pytest.raises(UserError, match="cannot save guard, which is a lock"):
        through_a_file({"guard": threading.Lock()})


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_a_layer_named_module_keeps_its_name(tmp_path, prefix):
    def make():
        return nn.ModuleDict({"module": nn.ModuleDict({"head": nn.Linear(2, 2)}), "head": nn.Linear(2, 2)})

    saved = make().state_dict()
    torch.save({prefix + name: tensor for name, tensor in saved.items()}, tmp_path / "w.pth")
    loaded = Solver(make(), "cpu").load_checkpoint(tmp_path / "w.pth").state_dict()
    assert all(torch.equal(loaded[name], saved[name]) for name in saved)


def train(tmp_path, rows, cfg=None, **options):
    cfg = cfg or Settings(output_dir=str(tmp_path), epoch_size=3)
    with Run(cfg, **options) as run:
        run.resume(Toy(run, ToyConfig()))
        for epoch in run.epochs():
            run.epoch_done(**rows[epoch])
    return run


@pytest.mark.parametrize(
    ("name", "options", "best"),
    [
        ("fid", {}, 2),
        ("top1_error", {}, 2),
        ("valRMSE", {}, 2),
        ("mIoU", {}, 3),
        ("precision", {}, 3),
        ("distance", {"higher_is_better": False}, 2),
        ("error_margin", {"higher_is_better": True}, 3),
    ],
)
def test_the_direction_of_the_best_epoch(tmp_path, capsys, name, options, best):
    run = train(tmp_path, [{"other": 0, name: value} for value in (2, 1, 3)], monitor=name, **options)
    assert run.best["epoch"] == best
    assert capsys.readouterr().out.count(f"the {'lowest' if best == 2 else 'highest'} {name}.") == 1


def test_a_monitor_that_never_appears_is_reported_once(tmp_path, capsys):
    assert train(tmp_path, [{"accuracy": 1}] * 3, monitor="val_f1").best == {}
    assert capsys.readouterr().err.count("no epoch has reported 'val_f1'") == 1


def test_is_last_by_name_finishes_the_run(tmp_path):
    run = train(tmp_path, [{"is_last": True, "accuracy": 1}])
    assert run.record.finished and run.record.history == [{"epoch": 1, "step": 0, "accuracy": 1}]


def test_a_setting_that_the_script_assigns_stays(tmp_path):
    cfg = parse(Settings, [f"--output_dir={tmp_path}", "--epoch_size=1"])
    cfg.lr = 0.5
    assert train(tmp_path, [{}], cfg).record.identity.settings["lr"] == cfg.lr == 0.5


def test_a_namespace_keeps_its_own_meanings_and_its_secrets(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py", "data", "--weights", "a.pt", "--train_url", str(tmp_path)])
    args = argparse.Namespace(
        weights="a.pt", root=Path("data"), api_key="hush", local_rank=0, epochs=1, seed=7
    )
    run = train(tmp_path, [{}], args, free=["root"])
    assert (run.cfg.weights, run.cfg.seed, run.cfg.epoch_size) == ("best", 7, 1)
    stored = (tmp_path / "checkpoint/config.yaml").read_text()
    assert 'args.weights: "a.pt"' in stored and 'root: "data"' in stored and "hush" not in stored
    assert run.record.identity.command.settings.keys() == {
        "epoch_size",
        "batch_size",
        "lr",
        "seed",
        "args.weights",
    }


def test_every_rank_knows_the_best_epoch(program):
    machine = program("""
    with Run(settings(), setup) as run:
        run.resume(toy := Toy(run))
        toy.train()
        print("best", run.best["epoch"])
    """)
    machine.flags = ["--val_losses", "3,1,2"]
    assert all("best 2" in said for said in run_two(machine))


WITH_ITS_OWN_COMMON = """
import common
from mean import train
from resumable.run import Run

assert common.NAME == "mine"
with Run(epoch_size=2) as run:
    train(run)
"""


def test_a_project_with_a_common_of_its_own(tmp_path):
    copy_common.main([str(tmp_path / "resumable")])
    (tmp_path / "common.py").write_text("NAME = 'mine'\n")
    shutil.copy(ROOT / "tests/programs/mean.py", tmp_path)
    (tmp_path / "mine.py").write_text(WITH_ITS_OWN_COMMON)
    command = [sys.executable, "-m", "tools.check_resume", tmp_path / "mine.py"]
    assert "Identical" in subprocess.check_output(command, cwd=ROOT, text=True)
    shutil.rmtree(tmp_path / "resumable")


def test_names_that_only_look_like_ours_or_like_secrets(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["mine.py", "--train_url", str(tmp_path), "--epoch_size", "1"])
    args = argparse.Namespace(rank=8, world_size=-1, token="char", secret_size=4, seed=-1)
    stored = train(tmp_path, [{}], args).record.identity.command.settings
    assert [stored[name] for name in ("rank", "token", "secret_size", "args.seed")] == [8, "char", 4, -1]
