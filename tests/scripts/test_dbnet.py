import json
import shutil
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from PIL import Image

import train_dbnet_ms
from common.errors import UserError
from common.frameworks import imagenet
from common.frameworks import mindspore as backend
from common.frameworks.mindspore.layers import DeformableConv2d
from config import DBNetConfig
from tasks.text import labels, sample, scores
from tests.harness.launchers import with_two_ranks
from tests.harness.support import ROOT, Machine, assert_survives_kills, outcome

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


@pytest.mark.campaign
def test_kills_in_pynative_mode(machines):
    straight, killed = machines(
        "--context_mode", "pynative", "--optimizer", "adam", "--lr", 0.001, "--ema_decay", 0.9
    )
    straight.run()
    assert_survives_kills(
        killed.trial(flags=lambda start: ["--num_workers", 2 - start]), straight.outcome(), kills=1
    )


@pytest.mark.campaign
def test_kills_of_dbnet_plus_plus_on_two_ranks(machines):
    straight, killed = machines(
        "--net", "DBnetPP", "--device_num", 2, "--batch_size", 1, "--save_every_steps", 2
    )
    assert "--device_num is 2" in straight.run(status=2)
    with_two_ranks(straight, "msrun")
    expected = outcome(straight.trial().finish())
    assert_survives_kills(killed.trial(disks=with_two_ranks(killed, "msrun")), expected, kills=1)


@pytest.mark.campaign
@pytest.mark.parametrize("backbone", ["resnet50", "deformable_resnet50"])
def test_a_resnet50_finds_text_and_resumes_exactly(tmp_path, backbone):
    flags = ["--backbone", backbone, "--epoch_size", 4]
    straight, killed = (Machine(tmp_path / name, SCRIPT, flags) for name in "ab")
    straight.run()
    assert straight.result()["best"]["hmean"] > 0.8
    assert_survives_kills(
        killed.trial(flags=lambda _: ["--save_every_steps", 20]), straight.outcome(), kills=1
    )
    shutil.rmtree(tmp_path)


@pytest.mark.long
def test_learns_the_sample_then_predicts_scores_and_exports(tmp_path):
    user = Machine(tmp_path, SCRIPT)
    user.env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    user.run("--epoch_size", 4)  # half of the sample's epochs are enough
    best = user.result()["best"]
    assert best["hmean"] > 0.85

    folder = sample.write(tmp_path / "pages")
    # From here on there is only the weights file, which carries the size and the chosen thresholds.
    user.flags = ["--pretrained", shutil.copy(user.store / "checkpoint/best.ckpt", tmp_path / "alone.ckpt")]
    user.run("--mode", "predict", "--input", folder / "val_images")
    predictions = user.store / "alone-predictions"
    shutil.make_archive(tmp_path / "found", "zip", predictions)
    scored = Machine(tmp_path, SCRIPT).run(
        "--mode", "eval", "--detections", "found.zip", "--gt_dir", folder / "val_gts"
    )
    assert json.loads(scored.splitlines()[-1])["hmean"] == best["hmean"]

    user.flags = ["--ckpt_load_name", "checkpoint"]
    user.run("--mode", "export")
    settings = json.loads((user.store / "checkpoint.mindir.json").read_text())
    assert (settings["thresh"], settings["box_thresh"]) == (best["thresh"], best["box_thresh"])
    photo = min((folder / "val_images").iterdir())
    with Image.open(photo) as image:
        image.crop((0, 0, image.width - 31, image.height)).save(tmp_path / "narrow.png")
    example = [sys.executable, "-I", ROOT / "examples/detect_text.py", user.store / "checkpoint.mindir"]
    said = subprocess.check_output([*example, photo, tmp_path / "narrow.png"], text=True)
    full, narrow = (json.loads(line)["boxes"] for line in said.splitlines() if line.startswith("{"))
    expected = labels.read_icdar(folder / f"val_gts/gt_{photo.stem}.txt")
    predicted = labels.read_detections(predictions / f"res_{photo.stem}.txt")
    assert narrow and scores.count(expected, list(map(np.array, full))) == scores.count(expected, predicted)


@pytest.mark.campaign
def test_a_deformable_backbone_with_an_average_resumes_exactly(machines):
    straight, stopped = machines(
        "--backbone", "deformable_resnet18", "--ema_decay", 0.9, "--flip_eval", "--thresh", 0.4
    )
    straight.run()
    stopped.run("--stop_after_steps", 3)
    stopped.wipe()
    stopped.run()
    assert stopped.outcome() == straight.outcome() and "thresh" not in straight.result()["best"]
    assert backend.read(straight.store / "checkpoint.ckpt")["backbone.layer2.0.conv2.offsets.weight"].any()


def test_a_deformable_convolution_begins_as_a_plain_one_and_has_the_right_gradient():
    ms.set_context(mode=ms.GRAPH_MODE)
    random, layer = np.random.default_rng(0), DeformableConv2d(2, 3, stride=2)
    x = ms.Tensor(random.normal(size=(1, 2, 7, 6)).astype(np.float32))
    plain = ms.nn.Conv2d(2, 3, 3, 2, "pad", 1, weight_init=ms.Tensor(layer.weight.asnumpy()))
    assert np.allclose(layer(x).asnumpy(), plain(x).asnumpy(), atol=1e-5)

    def total(bias):
        layer.offsets.bias.set_data(ms.Tensor(bias))
        return layer(x).asnumpy().sum()

    bias, nudges = random.uniform(0.2, 0.8, 27).astype(np.float32), np.eye(27, dtype=np.float32) / 100
    expected = [50 * (total(bias + nudge) - total(bias - nudge)) for nudge in nudges]
    total(bias)
    (found,) = ms.grad(layer, None, [layer.offsets.bias])(x)
    assert np.allclose(found.asnumpy(), expected, atol=0.01)


@pytest.mark.parametrize("text_share", [0, 0.1, 0.6])
def test_loss_equals_numpy(text_share):
    random, shape = np.random.default_rng(0), (2, 16, 16)
    logits, threshold, border = (
        random.normal(0, 2, shape),
        random.random(shape),
        random.uniform(0.3, 0.7, shape),
    )
    shrink, mask, border_mask = (random.random(shape) < share for share in (text_share, 0.9, 0.5))

    probs = 1 / (1 + np.exp(-logits))
    positives, negatives = -np.log(probs[shrink & mask]), -np.log(1 - probs[~shrink & mask])
    chosen = [*positives, *sorted(negatives, reverse=True)[: 3 * len(positives)]]
    binary = 1 / (1 + np.exp(-50 * (probs - threshold)))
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


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
def test_offsets_learn_at_their_share_of_the_rate(mode):
    class Layer(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.plain = ms.nn.Dense(1, 1, "ones", "zeros")
            self.offsets = ms.nn.Dense(1, 1, "ones", has_bias=False)

        def construct(self, x):
            return self.plain(x) + self.offsets(x)

    ms.set_context(mode=mode)
    cfg = DBNetConfig(weight_decay=1.0, momentum=0.0)
    net = ms.nn.SequentialCell(Layer())
    loss = ms.nn.WithLossCell(net, ms.nn.MSELoss())
    optimizer = train_dbnet_ms.make_optimizer(cfg, net)
    with pytest.raises(UserError, match="give TrainStep a group_share"):
        backend.TrainStep(loss, optimizer)
    step = backend.TrainStep(loss, optimizer, group_share=cfg.offset_lr_share)
    step.take(0.5, *np.zeros((2, 1, 1), np.float32))  # no error, so only the decay acts
    assert net[0].plain.weight.asnumpy().item() == pytest.approx(0.5)
    assert net[0].offsets.weight.asnumpy().item() == pytest.approx(0.95)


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
