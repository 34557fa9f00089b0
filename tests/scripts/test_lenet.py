import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from common.frameworks import mindspore as backend
from common.storage import open_store
from common.tasks import mnist
from tests.harness.data_sets import unpack_sample
from tests.harness.launchers import BIN, with_two_ranks
from tests.harness.platforms import on_qizhi
from tests.harness.support import ROOT, Machine, assert_survives_kills, free_port, outcome, wait_until

LENET = ROOT / "train_lenet_ms.py"
# One step in a call compiles fastest, and must give the same bits as the default ten.
QUICK = ["--epoch_size", 2, "--steps_per_call", 1]

pytestmark = pytest.mark.xdist_group("lenet")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("lenet"), LENET)
    machine.run("--epoch_size", 2)
    return machine


@pytest.fixture
def lenet(tmp_path):
    return Machine(tmp_path, LENET, QUICK)


def example(*words):
    command = [sys.executable, "-m", "benchmarks.lenet_example", *map(str, words), "--graph"]
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def test_the_two_commands_of_the_readme(tmp_path):
    machine = Machine(tmp_path, LENET)
    machine.places, machine.store = [], tmp_path / "output/train_lenet_ms"
    assert "WARNING" not in machine.run("--ckpt_save_name", "prev")
    assert machine.result("prev")["metrics"]["accuracy"] > 0.93
    machine.run("--ckpt_load_name", "prev")
    assert machine.result()["epoch"] == 10


def test_training_needs_no_test_digits(lenet, trained, tmp_path):
    data = unpack_sample(tmp_path / "data")
    for path in data.glob("t10k*"):
        path.unlink()
    lenet.run("--data_url", data)
    assert lenet.outcome() == trained.outcome()

    labels = data / "train-labels-idx1-ubyte"
    labels.write_bytes(labels.read_bytes()[:8] + bytes(sorted(labels.read_bytes()[8:])))
    assert "are sorted" in lenet.run("--data_url", data, "--mode", "check", status=2)


def test_kills(lenet, trained):
    lenet.flags += ["--save_every_steps", 7]
    trial = lenet.trial(flags=lambda start: ["--steps_per_call", 3 if start % 2 else 1])
    assert_survives_kills(trial, trained.outcome())
    assert (lenet.store / "checkpoint.ckpt").read_bytes() == (trained.store / "checkpoint.ckpt").read_bytes()


@pytest.mark.campaign
def test_kills_through_s3_on_several_threads(lenet, tmp_path, bucket, all_cores):
    straight = Machine(tmp_path / "straight", LENET, QUICK)  # `trained` saw fewer cores
    straight.run()
    lenet.places[-1] = bucket.url
    lenet.flags += ["--save_every_steps", 7]
    assert_survives_kills(lenet.trial(open_store(bucket.url)), straight.outcome(), kills=1, seed=1)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["MOUNT", "MOXING"])
def test_kills_on_qizhi(lenet, trained, tmp_path, moxing, mode):
    data = unpack_sample(tmp_path / "given/train").parent
    shutil.make_archive(tmp_path / "MnistDataset_mindspore", "zip", data)
    lenet.flags += ["--save_every_steps", 7]
    places = on_qizhi(lenet, mode, moxing, tmp_path / "MnistDataset_mindspore.zip")
    assert_survives_kills(lenet.trial(*places), trained.outcome(), kills=1, seed=1)


@pytest.mark.long
def test_weights_move_both_ways_with_the_usual_recipe(lenet, trained, tmp_path):
    data = unpack_sample(tmp_path / "raw")
    score = float(example(data, tmp_path, "--score", trained.store / "checkpoint.ckpt").splitlines()[-1])
    flags = ["--mode", "eval", "--pretrained", trained.store / "checkpoint.ckpt"]
    ours = json.loads(Machine(tmp_path / "scoring", LENET).run(*flags).splitlines()[-1])
    assert score == pytest.approx(ours["accuracy"], abs=1e-9)

    example(data, lenet.store, "--epochs", 1)
    theirs = backend.read(lenet.store / "checkpoint-1_156.ckpt")
    assert "optimizer state is loaded" in lenet.run(
        "--ckpt_load_name", "checkpoint-1_156", "--stop_after_steps", 1, "--lr", 0
    )
    assert np.array_equal(backend.read(lenet.store / "checkpoint.ckpt")["fc1.weight"], theirs["fc1.weight"])
    steps = backend.read(lenet.checkpoints()[0] / "optimizer.ckpt")["global_step"]
    assert steps == (157 if theirs["global_step"] else 0)  # MindSpore 2.0 counts only under a schedule


def test_eval_predict_and_export(trained, tmp_path):
    import mindspore as ms

    user = Machine(tmp_path, LENET, ["--ckpt_load_name", "checkpoint"])
    shutil.copytree(trained.store, user.store)
    scores = json.loads(user.run("--mode", "eval").splitlines()[-1])
    assert scores["val_loss"] != trained.result()["best"]["val_loss"]  # other digits chose the best epoch
    of_validation = json.loads(user.run("--mode", "eval", "--split", "val").splitlines()[-1])
    assert of_validation["val_loss"] == pytest.approx(trained.result()["best"]["val_loss"])

    test, pictures = mnist.load(mnist.SAMPLE, "t10k"), tmp_path / "图 片"
    pictures.mkdir()
    for index in range(30):
        picture = ImageOps.expand(Image.fromarray(test.pixels[index]), (0, 5, 30, 9)).resize((310, 230))
        (ImageOps.invert(picture).convert("RGB") if index % 2 else picture).save(pictures / f"{index}.jpg")
    pen = Image.new("RGBA", (800, 600))
    ImageDraw.Draw(pen).line([(200, 100), (450, 100), (300, 500)], "navy", 6)
    pen.save(pictures / "pen.png")
    laptop = Machine(tmp_path / "laptop", LENET)
    laptop.run("--mode", "predict", "--input", pictures, "--pretrained", user.store / "checkpoint/best.ckpt")
    answers = json.loads((laptop.store / "best-predictions.json").read_text())
    assert sum(answers[f"{index}.jpg"]["digit"] == test.labels[index] for index in range(30)) >= 27
    assert answers["pen.png"]["digit"] == 7

    user.run("--mode", "export")
    ms.set_context(mode=ms.GRAPH_MODE)
    graph = ms.nn.GraphCell(ms.load(str(user.store / "checkpoint.mindir")))
    guesses = [graph(ms.Tensor(test[index : index + 1][0])).asnumpy().argmax() for index in range(len(test))]
    assert np.mean(guesses == test.labels) == scores["accuracy"]


def test_pretrained_says_what_loaded(lenet, trained, tmp_path):
    import mindspore as ms

    weights = backend.read(trained.store / "checkpoint.ckpt")
    renamed = {f"moments.{name}": array for name, array in weights.items()}
    for name, arrays in (("renamed", renamed), ("head", {**weights, "fc3.bias": np.zeros(3, np.float32)})):
        ms.save_checkpoint(
            [{"name": k, "data": ms.Tensor(v)} for k, v in arrays.items()], str(tmp_path / name)
        )
    assert "nothing in" in lenet.run("-p", "renamed.ckpt", status=2)
    assert "Not loaded: fc3.bias" in lenet.run("-p", "head.ckpt", "--stop_after_steps", 1)


def test_denormal_momentum_is_stored_as_zero(tmp_path):
    import mindspore as ms

    from common.frameworks import mindspore as backend

    moment = ms.Parameter(ms.Tensor(np.array([6e-45, -6e-45, 1e-30], np.float32)), name="moment")
    backend.State(ms.nn.Dense(1, 1), moment).capture()(tmp_path)
    stored = backend.read(tmp_path / "optimizer.ckpt")["moment"]
    assert stored.tobytes() == np.array([0, 0, 1e-30], np.float32).tobytes()


def test_refusals(lenet, tmp_path):
    Machine(tmp_path).run("--ckpt_save_name", "toy")
    assert "another script, toy.py" in lenet.run("--ckpt_load_name", "toy", status=2)
    assert "not a complete MindSpore" in lenet.run("-p", lenet.store / "toy.ckpt", status=2)
    assert "--device_target is Ascend" in lenet.run("--device_target", "Ascend", status=2)


@pytest.mark.campaign
@pytest.mark.skipif(not (BIN / "msrun").exists(), reason="this MindSpore has no msrun")
def test_two_ranks_under_msrun(tmp_path):
    flags = [*QUICK, "--batch_size", 16, "--save_every_steps", 7]
    straight, killed = Machine(tmp_path / "a", LENET, flags), Machine(tmp_path / "b", LENET, flags)
    with_two_ranks(straight, "msrun")
    expected = outcome(straight.trial().finish())
    assert expected[1][-1]["step"] == 280
    disks = with_two_ranks(killed, "msrun")
    assert_survives_kills(killed.trial(disks=disks), expected, kills=1)
    assert not disks[1].exists()


@pytest.mark.long
def test_ranks_from_platform_variables_stop_together_and_continue_as_one(tmp_path, trained):
    (tmp_path / "table.json").write_text('{"server_list": [{"server_id": "127.0.0.1"}]}')
    group = {
        "RANK_SIZE": "2",
        "MASTER_PORT": str(free_port()),
        "RANK_TABLE_FILE": str(tmp_path / "table.json"),
    }
    flags = [*QUICK, "--batch_size", 16, "--device_target", "CPU"]
    nodes = [Machine(tmp_path / str(rank), LENET, flags) for rank in range(2)]
    for rank, node in enumerate(nodes):
        node.env |= {**group, "RANK_ID": str(rank), "ASCEND_DEVICE_ID": str(rank)}
    processes = [node.start("--ckpt_save_name", "two", "--save_every_steps", 5) for node in nodes]
    try:
        wait_until(lambda: any(nodes[0].store.glob("two/checkpoints/*/manifest.json")))
    finally:
        os.kill(processes[1].pid, signal.SIGTERM)
        for node, process in zip(nodes, processes):
            node.end(process, status=143)
    alone = Machine(tmp_path / "0", LENET)
    alone.wipe()
    assert f"from step {alone.result('two')['step']}" in alone.run(
        "--ckpt_load_name", "two", "--batch_size", 32
    )
    assert alone.result()["step"] == 280
    # The same samples in the same steps as one rank at batch 32; only the rounding differs.
    assert alone.rows()[0]["loss"] == pytest.approx(trained.rows()[0]["loss"], rel=0.02)


@pytest.mark.campaign
def test_the_best_recipe_resumes_exactly(tmp_path):
    flags = ["--config_path", ROOT / "examples/mnist-best.yaml", "--epoch_size", 2]
    straight, stopped = (Machine(tmp_path / name, LENET, flags) for name in "ab")
    straight.run()
    stopped.run("--stop_after_steps", 23)
    stopped.wipe()
    stopped.run("--steps_per_call", 1)
    assert stopped.outcome() == straight.outcome()


def test_the_fast_steps_compute_what_the_network_does():
    import mindspore as ms

    from common.frameworks.mindspore import steps
    from train_lenet_ms import LeNet5

    class WithShortcut(LeNet5):
        def construct(self, x):
            return self.pool(self.relu(self.conv1(x))) + x.mean()

    class WithTanh(LeNet5):
        def construct(self, x):
            return self.pool(self.tanh(self.conv1(x)))

    with_tanh, with_shortcut, net = WithTanh(), WithShortcut(), LeNet5()
    with_tanh.tanh = ms.nn.Tanh()
    assert all(steps._with_conv_pools(each) is each for each in (with_tanh, with_shortcut))

    ms.set_context(mode=ms.GRAPH_MODE)
    names, fast = [p.name for p in net.get_parameters()], steps._with_conv_pools(net)
    x = ms.Tensor(np.random.default_rng(0).normal(size=(2, 1, 32, 32)).astype(np.float32))
    assert fast is not net and np.allclose(fast.set_train()(x).asnumpy(), net(x).asnumpy(), atol=1e-4)
    assert list(map(id, fast.get_parameters())) == list(map(id, net.get_parameters()))
    assert [p.name for p in net.get_parameters()] == names
