import json
import shutil
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest

import train_dbnet_ms
from common.errors import UserError
from common.frameworks import imagenet
from common.frameworks import mindspore as backend
from common.tasks.text import data, labels, sample
from config import DBNetConfig
from tests.launchers import with_two_ranks
from tests.support import ROOT, Machine, assert_survives_kills, outcome

SCRIPT = ROOT / "train_dbnet_ms.py"
TINY = (
    "--imagenet false --inner_channels 16 --crop_size 64 --scale_range 0.5,1 --eval_size 64,96 --batch_size 2"
)
TINY += " --epoch_size 2 --eval_every 1 --num_workers 0 --save_every_steps 5"

pytestmark = pytest.mark.xdist_group("dbnet")


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return sample.write(tmp_path_factory.mktemp("pages"), {"train": 8, "val": 3})


@pytest.fixture
def machines(tmp_path, pages):
    yield lambda *flags: [
        Machine(tmp_path / name, SCRIPT, ["--data_url", pages, *TINY.split(), *flags]) for name in "ab"
    ]
    shutil.rmtree(tmp_path)


def test_kills_in_pynative_mode(machines):
    straight, killed = machines("--context_mode", "pynative", "--optimizer", "adam", "--lr", 0.001)
    straight.run()
    assert_survives_kills(
        killed.trial(flags=lambda start: ["--num_workers", 2 - start]), straight.outcome(), kills=1
    )


@pytest.mark.long
def test_kills_of_dbnet_plus_plus_on_two_ranks(machines):
    straight, killed = machines(
        "--net", "DBnetPP", "--device_num", 2, "--batch_size", 1, "--save_every_steps", 2
    )
    assert "--device_num is 2" in straight.run(status=2)
    with_two_ranks(straight, "msrun")
    expected = outcome(straight.trial().finish())
    assert_survives_kills(killed.trial(disks=with_two_ranks(killed, "msrun")), expected, kills=1)


def test_learns_the_sample_then_predicts_scores_and_exports(tmp_path):
    user = Machine(tmp_path, SCRIPT)
    user.env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    user.run("--epoch_size", 4)  # half of the sample's epochs are enough
    best = user.result()["best"]["hmean"]
    assert best > 0.85

    folder = sample.write(tmp_path / "pages")
    user.flags = ["--ckpt_load_name", "checkpoint"]
    user.run("--mode", "predict", "--input", folder / "val_images")
    shutil.make_archive(tmp_path / "found", "zip", user.store / "checkpoint-predictions")
    scored = Machine(tmp_path, SCRIPT).run(
        "--mode", "eval", "--detections", "found.zip", "--gt_dir", folder / "val_gts"
    )
    assert json.loads(scored.splitlines()[-1])["hmean"] == best

    user.run("--mode", "export")
    ms.set_context(mode=ms.GRAPH_MODE)
    graph = ms.nn.GraphCell(ms.load(str(user.store / "checkpoint.mindir")))
    page, cfg = data.load(folder, ("", ""), ("", ""), 0)["val"][0], DBNetConfig(eval_size=(160, 256))
    found = train_dbnet_ms.detect(cfg, SimpleNamespace(set_train=lambda _: graph), page.pixels())
    rows = (user.store / f"checkpoint-predictions/res_{page.image.stem}.txt").read_text()
    assert rows and labels.to_rows(found) == rows


@pytest.mark.parametrize("text_share", [0, 0.1, 0.6])
def test_loss_equals_numpy(text_share):
    random, shape = np.random.default_rng(0), (2, 16, 16)
    logits, threshold, border = (
        random.normal(0, 2, shape),
        random.random(shape),
        random.uniform(0.3, 0.7, shape),
    )
    shrink, mask, border_mask = (random.random(shape) < share for share in (text_share, 0.9, 0.5))

    chances = 1 / (1 + np.exp(-logits))
    positives, negatives = -np.log(chances[shrink & mask]), -np.log(1 - chances[~shrink & mask])
    chosen = [*positives, *sorted(negatives, reverse=True)[: 3 * len(positives)]]
    binary = 1 / (1 + np.exp(-50 * (chances - threshold)))
    dice = 1 - 2 * binary[shrink & mask].sum() / (binary[mask].sum() + len(positives))
    expected = (
        5 * sum(chosen) / max(len(chosen), 1) + 10 * np.abs(threshold - border)[border_mask].mean() + dice
    )

    class Passing(ms.nn.Cell):
        def construct(self, both):
            return both[0], both[1]

    ms.set_context(mode=ms.GRAPH_MODE)
    given = (np.stack([logits, threshold]), shrink, mask, border, border_mask)
    loss = train_dbnet_ms.L1BalanceCELoss(Passing(), DBNetConfig())(
        *(ms.Tensor(a.astype(np.float32)) for a in given)
    )
    assert loss.asnumpy() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
def test_rate_and_weight_decay_reach_the_optimizer(mode):
    cfg = DBNetConfig(weight_decay=0.5, momentum=0.0, epoch_size=9, lr=1.0, warmup_epochs=2)
    rates = [train_dbnet_ms.learning_rate(cfg, epoch / 9) for epoch in (1, 5)]
    assert rates == pytest.approx([0.51 * 0.9**0.9, 0.5**0.9])
    ms.set_context(mode=mode)
    net = ms.nn.Dense(1, 1, "ones", "ones")
    step = backend.TrainStep(
        ms.nn.WithLossCell(net, ms.nn.MSELoss()), train_dbnet_ms.make_optimizer(cfg, net)
    )
    for rate in rates:
        step.take(rate, *np.array([[[0]], [[1]]], np.float32))  # no error, so only the decay acts
    assert net.weight.asnumpy().item() == pytest.approx((1 - rates[0] / 2) * (1 - rates[1] / 2))
    assert net.bias.asnumpy().item() == 1


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_backbone_computes_what_timms_weights_mean(name):
    import torch
    from torch.nn import functional

    try:
        arrays = imagenet.resnet(name)
    except UserError as error:
        pytest.skip(str(error))
    weights = {key: torch.from_numpy(array) for key, array in arrays.items()}

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(
            functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *statistics
        )

    pixels = np.random.default_rng(0).normal(size=(1, 3, 64, 64)).astype(np.float32)
    x = functional.max_pool2d(layer(torch.from_numpy(pixels), "conv1", "bn1", 2).relu(), 3, 2, 1)
    depth = 3 if name == "resnet50" else 2
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride, y = 2 if block.endswith(".0") and block != "layer1.0" else 1, x
        for index in range(1, depth + 1):
            y = layer(
                y.relu(), f"{block}.conv{index}", f"{block}.bn{index}", stride if index == depth - 1 else 1
            )
        if f"{block}.downsample.0.weight" in weights:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()

    ms.set_context(mode=ms.GRAPH_MODE)
    net = train_dbnet_ms.DBNet(DBNetConfig(backbone=name)).backbone
    backend.load_timm(net, arrays)
    assert np.allclose(net.set_train(False)(ms.Tensor(pixels))[-1].asnumpy(), x, atol=1e-3)
