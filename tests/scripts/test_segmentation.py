import base64
import io
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import train_torch_seg
from common.errors import UserError
from common.frameworks import imagenet
from config import SegmentationConfig
from tasks.segmentation import sample
from tests.harness.launchers import with_two_ranks
from tests.harness.serving import SERVE
from tests.harness.support import ROOT, Machine, assert_survives_kills, free_port, outcome, wait_until

SCRIPT = ROOT / "train_torch_seg.py"
RECIPE = "--epoch_size 2 --batch_size 2 --accumulate 2 --cutmix 0.5 --dice 0.5 --clip_norm 5 --crop_size 64"
RECIPE += " --scale 0.75 --decoder_channels 16,16 --imagenet false --ema_decay 0.9 --flip_eval --encoder_lr_factor 0.5"

pytestmark = pytest.mark.xdist_group("segmentation")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = sample.write(tmp_path_factory.mktemp("data"), 27)  # 24 to train, and an odd 3 to validate
    for name, mode in (("0000.png", "L"), ("0001.png", "RGBA")):
        for kind in ("images", "masks"):
            with Image.open(folder / kind / name) as image:
                (image.convert(mode) if kind == "images" else image).crop((0, 0, 71, 45)).save(
                    folder / kind / name
                )
    return folder


def machine(folder, data):
    made = Machine(folder, SCRIPT, ["--data_url", data, *RECIPE.split()])
    made.env["OMP_NUM_THREADS"] = "1"
    return made


def call(machine, *flags):
    """The command in this process, which has already paid for importing PyTorch."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as OMP_NUM_THREADS does for the commands
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RESUMABLE_TRAINING_CACHE", machine.env["RESUMABLE_TRAINING_CACHE"])
            train_torch_seg.main(machine.command(*flags)[2:])
    finally:
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    straight = machine(tmp_path_factory.mktemp("segmentation"), data)
    call(straight, "--num_workers", 0, "--deliver_package", "true")
    return straight


@pytest.fixture
def segmenter(tmp_path, data):
    yield machine(tmp_path, data)
    shutil.rmtree(tmp_path)  # checkpoints of 140 MB


@pytest.mark.campaign
def test_sample_needs_no_flags_and_no_download(tmp_path):
    user = Machine(tmp_path, SCRIPT)
    user.places, user.store, user.env["HF_HUB_OFFLINE"] = [], tmp_path / "output/train_torch_seg", "1"
    user.env |= {"HF_HOME": str(tmp_path / "hub"), "OMP_NUM_THREADS": "1"}
    user.run()
    assert user.result()["best"]["miou"] > 0.7 and (user.store / "checkpoint/predictions.jpg").exists()


@pytest.mark.campaign
def test_kills_with_a_changing_worker_count(segmenter, trained):
    segmenter.flags += ["--save_every_steps", 2]
    trial = segmenter.trial(flags=lambda start: ["--num_workers", (2, 0, 1)[start]])
    assert_survives_kills(trial, trained.outcome(), kills=2)


@pytest.mark.long
def test_signal_to_the_whole_group_saves_and_leaves_no_workers(segmenter, trained):
    process = segmenter.start("--num_workers", 2)
    wait_until(lambda: len(psutil.Process(process.pid).children()) == 2)
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGTERM)
    segmenter.end(process, status=143)
    assert not any(worker.is_running() for worker in workers) and segmenter.result()["step"] > 0
    segmenter.wipe()
    segmenter.run()
    assert segmenter.outcome() == trained.outcome()


@pytest.mark.long
def test_two_ranks(tmp_path, data, segmenter, capsys):
    straight = machine(tmp_path / "straight", data)
    straight.flags += ["--num_workers", 0]
    port = free_port()
    nodes = [  # as ModelArts starts them
        straight.start(
            f"--init_method=tcp://127.0.0.1:{port}",
            "--world_size=2",
            f"--rank={rank}",
            env={"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    for node in nodes:
        straight.end(node)
    # One process scores the same, so the ranks saw each validation image exactly once.
    straight.flags = []
    call(straight, "--mode", "eval", "--ckpt_load_name", "checkpoint", "--weights", "last")
    alone = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert {name: alone[name] for name in ("miou", "pixel_accuracy")}.items() <= straight.result()[
        "metrics"
    ].items()

    segmenter.flags += ["--save_every_steps", 2, "--num_workers", 0]
    disks = with_two_ranks(segmenter, "torchrun")
    assert_survives_kills(segmenter.trial(disks=disks), straight.outcome(), kills=1, seed=1)
    assert outcome(segmenter.trial().newest())[1][-1]["step"] == 6


@pytest.mark.long
def test_modelarts_node_with_two_cards_starts_a_rank_for_each(segmenter):
    segmenter.env |= {"MA_NUM_GPUS": "2", "GLOO_SOCKET_IFNAME": "lo"}
    segmenter.run(
        f"--init_method=tcp://127.0.0.1:{free_port()}", "--rank=0", "--world_size=1", "--epoch_size=1"
    )
    assert segmenter.result()["step"] == 3


def test_every_file_loads_in_restricted_mode(trained):
    paths = list(trained.store.rglob("*.pth"))
    assert len(paths) >= 6 and all(torch.load(path, weights_only=True) for path in paths)
    assert "head.weight" in torch.load(trained.store / "checkpoint.pth", weights_only=True)["state_dict"]


def test_predict_onnx_and_the_package_agree_with_the_model(trained, data, tmp_path):
    import onnxruntime

    user = Machine(tmp_path, SCRIPT, ["--ckpt_load_name", "checkpoint", "--train_url", trained.store])
    photo = data / "images/0001.png"
    laptop = Machine(tmp_path / "laptop", SCRIPT)
    pull = [sys.executable, "-m", "tools.runs", "pull", trained.store, "checkpoint", laptop.local]
    subprocess.run(pull, cwd=ROOT, check=True)
    call(laptop, "--ckpt_load_name", "checkpoint", "--mode", "predict", "--input", photo)
    user.run("--mode", "export")
    with Image.open(laptop.store / "checkpoint-predictions/0001_mask.png") as mask:
        predicted = np.asarray(mask)
    assert predicted.shape == (45, 71) and (laptop.local / "checkpoint-predictions/0001_overlay.jpg").exists()

    net = train_torch_seg.UNet(
        SegmentationConfig(num_classes=4, decoder_channels=(16, 16), scale=0.75, flip_eval=True)
    ).eval()
    net.load_state_dict(torch.load(trained.store / "checkpoint/model_best.pth")["state_dict"])
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 3, 77, 101)).astype(np.float32)
    (logits,) = onnxruntime.InferenceSession(user.local / "checkpoint.onnx").run(None, {"pixels": pixels})
    assert np.allclose(logits, net(torch.from_numpy(pixels)).detach(), atol=1e-3)

    for package in (user.local / "checkpoint-package/model", trained.store / "checkpoint/model"):
        assert json.loads((package / "config.json").read_text())["model_type"] == "PyTorch"
        assert torch.load(package / "model.pth", weights_only=True).keys() == net.state_dict().keys()
        reply = json.loads(
            subprocess.check_output([sys.executable, "-I", "-c", SERVE, package, photo], cwd=tmp_path)
        )
        served = np.asarray(Image.open(io.BytesIO(base64.b64decode(reply["mask_png"]))))
        assert np.mean(served == predicted) > 0.999


def test_loss_equals_the_plain_formulas():
    torch.manual_seed(0)
    logits, targets, weights = torch.randn(2, 3, 5, 5), torch.randint(4, (2, 5, 5)), torch.rand(3)
    truth = torch.nn.functional.one_hot(targets).permute(0, 3, 1, 2)[:, :3]
    probs = logits.softmax(1) * (targets != 3)[:, None]
    dice = 1 - (2 * (probs * truth).sum((0, 2, 3)) + 1) / ((probs + truth).sum((0, 2, 3)) + 1)
    expected = torch.nn.functional.cross_entropy(logits, targets, weights, ignore_index=3) + 0.5 * dice.mean()
    assert torch.allclose(
        train_torch_seg.criterion(logits, targets.where(targets != 3, 255), weights, 0.5), expected
    )
    assert train_torch_seg.criterion(logits, torch.full_like(targets, 255), weights, 0.5) == 0


@pytest.mark.long
def test_imagenet_weights_from_the_hub_or_a_file_are_needed_once(segmenter, tmp_path):
    from safetensors.numpy import save_file

    try:
        arrays = imagenet.resnet("resnet18")
    except UserError as error:
        pytest.skip(str(error))
    save_file(arrays, tmp_path / "model.safetensors")
    segmenter.env |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    segmenter.flags += ["--imagenet", "true", "--lr", 0, "--stop_after_steps", 1]
    assert "--imagenet_file" in segmenter.run(status=2)
    call(segmenter, "--imagenet_file", tmp_path / "model.safetensors")
    segmenter.wipe()
    assert "from step 1" in segmenter.run()
    weights = torch.load(segmenter.store / "checkpoint.pth")["state_dict"]
    assert np.array_equal(weights["encoder.layer4.1.conv2.weight"], arrays["layer4.1.conv2.weight"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["test_efficientnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"]
)
def test_a_timm_encoder_takes_any_size(name):
    pytest.importorskip("timm")
    net = train_torch_seg.UNet(SegmentationConfig(num_classes=3, encoder=name, decoder_channels=(8, 8, 8, 8)))
    pixels = torch.rand(1, 3, 45, 71) * 255
    assert net.eval()(pixels).shape == (1, 3, 45, 71)
    if name == "test_convnext":
        import onnxruntime

        exported = train_torch_seg.backend.to_onnx(net, torch.zeros(1, 3, 64, 64), "pixels", "logits")
        (logits,) = onnxruntime.InferenceSession(exported).run(None, {"pixels": pixels.numpy()})
        assert np.allclose(logits, net(pixels).detach(), atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_a_timm_encoder_from_a_file_resumes_exactly_in_bfloat16(tmp_path, data, capsys):
    timm = pytest.importorskip("timm")
    weights = timm.create_model("test_convnext").state_dict()
    torch.save(weights, tmp_path / "encoder.pth")
    flags = ["--encoder", "test_convnext", "--imagenet", "true", "--imagenet_file", tmp_path / "encoder.pth"]
    flags += ["--encoder_lr_factor", 0, "--cpu_bfloat16", "--epoch_size", 1]
    straight, stopped = (machine(tmp_path / name, data) for name in "ab")
    call(straight, *flags)
    call(stopped, *flags, "--stop_after_steps", 2)
    stopped.wipe()
    call(stopped, *flags)
    assert stopped.outcome() == straight.outcome()
    trained = torch.load(straight.store / "checkpoint.pth")["state_dict"]
    assert torch.allclose(trained["encoder.model.stem_0.weight"], weights["stem.0.weight"], atol=1e-6)
    with pytest.raises(SystemExit, match="2"):
        call(machine(tmp_path / "c", data), "--encoder", "convnxt_atto")
    assert "timm has no such model" in capsys.readouterr().err


def test_an_export_that_would_work_at_only_one_size_is_refused():
    class Centred(torch.nn.Module):
        def forward(self, pixels):
            return pixels - pixels.sum(3, keepdim=True) / int(pixels.shape[3])

    backend, example = train_torch_seg.backend, torch.zeros(1, 3, 64, 64)
    with pytest.raises(UserError, match="only on images of 64x64"):
        backend.to_onnx(Centred().eval(), example, "pixels", "logits")
    with pytest.raises(UserError, match="only on images of 64x64"):
        backend.to_torchscript(Centred().eval(), example)
