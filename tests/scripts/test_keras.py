import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import common  # noqa: F401

# isort: split
import keras
import tensorflow as tf
import torch

import train_keras
import train_torch_seg
from common.errors import UserError
from common.frameworks import imagenet
from config import CaptionConfig
from tasks.captions import sample, words
from tests.harness.support import ROOT, Machine, assert_survives_kills, flip_a_bit, real_data

SCRIPT = ROOT / "train_keras.py"
SMALL = "--encoder resnet18 --imagenet false --image_size 32 --embedding_size 32 --hidden_size 32"
# A rate that soon overfits, so that the rate is cut and the run stops early.
RECIPE = f"{SMALL} --epoch_size 60 --batch_size 2 --lr 0.03 --patience 2 --dropout 0.1"

pytestmark = pytest.mark.xdist_group("keras")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return sample.write(tmp_path_factory.mktemp("captions"), 60)


def machine(folder, data):
    return Machine(folder, SCRIPT, ["--data_url", data, *RECIPE.split()])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    straight = machine(tmp_path_factory.mktemp("keras"), data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RESUMABLE_TRAINING_CACHE", straight.env["RESUMABLE_TRAINING_CACHE"])
        call(straight)
    return straight


def call(machine, *flags):
    """The command in this process, which has already paid for importing TensorFlow."""
    train_keras.main(machine.command(*flags)[2:])


@pytest.mark.campaign
def test_sample_needs_no_flags_and_no_download(tmp_path, monkeypatch, capsys):
    user = Machine(tmp_path, SCRIPT)
    user.places, user.store = [], tmp_path / "output/train_keras"
    user.env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    assert "Total params" in user.run()
    assert "disc" in (user.store / "checkpoint/predictions.html").read_text()
    assert list((user.store / "checkpoint/tensorboard/validation").glob("events*"))
    monkeypatch.chdir(tmp_path)
    call(user, "--mode", "eval", "--ckpt_load_name", "checkpoint")
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scores["bleu4"] > 0.9 > 0.6 > scores["shuffled_bleu4"]
    assert scores["val_loss"] == pytest.approx(user.result()["best"]["val_loss"], rel=1e-4)


@pytest.mark.long
def test_kills_keep_the_rate_cuts_the_early_stop_and_the_best(tmp_path, data, trained):
    rows = trained.rows()
    assert len(rows) < 60 and len({row["learning_rate"] for row in rows}) > 1
    killed = machine(tmp_path, data)
    killed.flags += ["--save_every_steps", 25]
    trial = killed.trial(disks=[killed.local, tmp_path / "cache"])
    assert_survives_kills(trial, trained.outcome(), kills=2)
    assert "Features of 60 of 60 images are cached" in trial.output
    assert killed.result() | {"resumes": None} == trained.result() | {"resumes": None}
    assert killed.result()["status"] == "finished"
    assert killed.result()["best"]["val_loss"] == min(row["val_loss"] for row in rows)
    mine, theirs = (keras.saving.load_model(m.store / "checkpoint/best.keras") for m in (killed, trained))
    assert all(map(np.array_equal, mine.get_weights(), theirs.get_weights()))


def test_an_early_stopped_run_is_finished_and_can_train_further(tmp_path, data, trained, capsys):
    user = machine(tmp_path, data)
    shutil.copytree(trained.store, user.store)
    call(user)
    assert "already finished" in capsys.readouterr().out and user.rows() == trained.rows()
    call(user, "--ckpt_load_name", "checkpoint", "--ckpt_save_name", "more", "--epoch_size", 2)
    further = user.rows("more")[len(trained.rows()) :]
    assert len(further) == 2 and further[0]["learning_rate"] == pytest.approx(0.03)


@pytest.mark.campaign
def test_two_logical_devices(tmp_path):
    data = sample.write(tmp_path / "data", 20)  # mirrored steps are slow
    straight, broken = machine(tmp_path / "straight", data), machine(tmp_path / "broken", data)
    for each in (straight, broken):
        each.flags += ["--cpu_devices", 2, "--epoch_size", 2]
    straight.run()
    assert straight.result()["step"] == 2 * (36 // 4)
    broken.run("--stop_after_steps", 13)
    broken.wipe()
    broken.run()
    assert broken.outcome() == straight.outcome()


@pytest.mark.long
def test_the_published_model_opens_with_keras_alone(trained):
    code = "import keras, sys; print(keras.saving.load_model(sys.argv[1]).get_layer('vocabulary').get_vocabulary())"
    said = subprocess.check_output(
        [sys.executable, "-c", code, "checkpoint.keras"], cwd=trained.store, text=True
    )
    assert "disc" in said


def test_predict_and_export_agree(tmp_path, data, trained):
    user = machine(tmp_path, data)
    shutil.copytree(trained.store, user.store)
    user.flags = []
    photos = tmp_path / "photos"
    (photos / "deep").mkdir(parents=True)
    shutil.copy(data / "images/0001.png", photos / '<b>"一.png')
    Image.open(data / "images/0002.png").convert("P").resize((90, 50)).save(photos / "deep/b.gif")
    call(user, "--mode", "predict", "--ckpt_load_name", "checkpoint", "--input", photos)
    answers = json.loads((user.store / "checkpoint-predictions.json").read_text())
    assert list(answers) == ['<b>"一.png', "deep/b.gif"] and all("disc" in text for text in answers.values())
    assert "<b>" not in (user.store / "checkpoint-predictions.html").read_text()
    laptop = Machine(tmp_path / "laptop", SCRIPT)  # with no flags: the file carries its settings
    call(laptop, "--mode", "export", "--pretrained", user.store / "checkpoint/best.keras")
    served = tf.saved_model.load(laptop.store / "best-savedmodel")
    pixels = np.stack([train_keras.images.square(photos / name, 32) for name in answers]).astype(np.float32)
    assert [text.decode() for text in served.serve(pixels).numpy()] == list(answers.values())


def test_other_words_cannot_continue_a_run(tmp_path, data, trained, capsys):
    user = machine(tmp_path, shutil.copytree(data, tmp_path / "data"))
    shutil.copytree(trained.store, user.store)
    table = tmp_path / "data/captions.csv"
    table.write_text(table.read_text().replace("disc", "dish"))
    with pytest.raises(SystemExit, match="2"):
        call(user, "--ckpt_load_name", "checkpoint", "--ckpt_save_name", "other")
    assert "the vocabulary" in capsys.readouterr().err

    # With no learning rate, the new run keeps the weights that it began with.
    source = user.store / "checkpoint.keras"
    call(user, "--pretrained", source, "--ckpt_save_name", "other", "--lr", 0, "--stop_after_steps", 1)
    models = [keras.saving.load_model(path) for path in (source, user.store / "other.keras")]
    for layer, is_taken in (("lstm", True), ("word_embedding", False), ("next_word", False)):
        theirs, ours = (model.get_layer(layer).get_weights()[0] for model in models)
        assert theirs.shape == ours.shape and np.array_equal(theirs, ours) == is_taken


@pytest.mark.campaign
def test_extraction_continues_on_an_empty_machine(tmp_path, monkeypatch, capsys):
    folder = sample.write(tmp_path / "data", 300)
    straight, user = machine(tmp_path / "straight", folder), machine(tmp_path, folder)
    straight.flags += ["--epoch_size", 1, "--steps_per_epoch", 5]
    user.flags = straight.flags
    call(straight)
    assert straight.result()["step"] == 5
    # What a kill leaves: one whole file of features, and here also a damaged one.
    shutil.copytree(straight.store / "feature-cache", user.store / "feature-cache")
    short, damaged, _ = sorted(user.store.glob("feature-cache/*/*"), key=lambda path: path.stat().st_size)
    short.unlink()
    flip_a_bit(damaged)
    monkeypatch.setenv("RESUMABLE_TRAINING_CACHE", str(tmp_path / "empty"))
    call(user)
    said = capsys.readouterr()
    assert "Features of 128 of 300 images are cached" in said.out and "damaged" in said.err
    assert user.outcome() == straight.outcome()
    assert damaged.read_bytes() == (straight.store / damaged.relative_to(user.store)).read_bytes()


@pytest.mark.campaign
@pytest.mark.parametrize(("name", "captions"), [("flickr8k", "zh_aic_format_dev.json"), ("coco_mini", "")])
def test_real_chinese_and_coco_data(tmp_path, name, captions):
    folder = real_data(name)
    user = Machine(tmp_path, SCRIPT, [*SMALL.split(), "--data_url", folder, "--captions", captions])
    call(user, "--epoch_size", 3, "--steps_per_epoch", 20, "--lr", 0.02)
    user.flags = []
    call(user, "--mode", "predict", "--ckpt_load_name", "checkpoint", "--input", next(folder.rglob("*.jpg")))
    (caption,) = json.loads((user.store / "checkpoint-predictions.json").read_text()).values()
    assert caption and (" " not in caption and not caption.isascii()) == (name == "flickr8k")


def test_a_wide_beam_finds_the_likeliest_caption():
    cfg = CaptionConfig(
        encoder="resnet18",
        embedding_size=8,
        hidden_size=8,
        max_words=3,
        beam_size=40,
        length_power=1,
        repeat_penalty=0,
    )
    vocabulary = [*words.SPECIAL, "a", "b", "c"]
    keras.utils.set_random_seed(0)
    model, decoder = train_keras.networks(cfg, vocabulary)
    model.set_weights([3 * array for array in model.get_weights()])
    features = np.random.default_rng(0).normal(size=(6, 512)).astype(np.float32)
    choices = [[*ids, words.END][:3] for n in range(4) for ids in itertools.product((4, 5, 6), repeat=n)]
    ids = np.array([[words.START, *choice, 0, 0][:4] for choice in choices])
    expected = []
    for row in features:
        log_probs = tf.nn.log_softmax(decoder([np.tile(row, (len(ids), 1)), ids[:, :-1]])).numpy()
        means = [log_probs[at, range(len(choice)), choice].mean() for at, choice in enumerate(choices)]
        expected.append(" ".join(vocabulary[n] for n in choices[np.argmax(means)] if n != words.END))
    assert len(set(expected)) > 1
    assert [text.decode() for text in train_keras.beam_search(cfg, model)(features).numpy()] == expected


def test_the_encoder_equals_pytorchs():
    try:
        arrays = imagenet.resnet("resnet18")
    except UserError as error:
        pytest.skip(str(error))
    theirs = train_torch_seg.ResNet18().eval()
    theirs.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 70, 70, 3)).astype(np.float32)
    expected = theirs(torch.from_numpy((pixels - imagenet.MEAN) / imagenet.STD).permute(0, 3, 1, 2))[-1].mean(
        (2, 3)
    )
    found = train_keras.resnet(CaptionConfig(encoder="resnet18", image_size=70))(pixels)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-3)


@pytest.mark.campaign
def test_attention_and_an_average_resume_exactly(tmp_path, data):
    straight, stopped = (machine(tmp_path / name, data) for name in "ab")
    flags = ["--image_size", 64, "--attention_grid", 2, "--ema_decay", 0.9, "--epoch_size", 3]
    call(straight, *flags)
    for steps in (20, 34, 0):  # inside the first epoch, and at its end
        stopped.wipe()
        call(stopped, *flags, "--stop_after_steps", steps)
    assert stopped.outcome() == straight.outcome()


@pytest.mark.long
def test_dinov2_equals_timms():
    timm = pytest.importorskip("timm")
    try:
        encoder = train_keras.make_encoder(
            CaptionConfig(encoder="dinov2_small", image_size=56, attention_grid=4)
        )
    except UserError as error:
        pytest.skip(str(error))
    theirs = timm.create_model(imagenet.DINOV2.removeprefix("timm/"), pretrained=True, img_size=56).eval()
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 56, 56, 3)).astype(np.float32)
    tokens = theirs.forward_features(
        torch.from_numpy((pixels - imagenet.MEAN) / imagenet.STD).permute(0, 3, 1, 2)
    )
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1), tokens[:, 1:].flatten(1)], 1)
    np.testing.assert_allclose(encoder(pixels), expected.detach(), atol=0.02)
