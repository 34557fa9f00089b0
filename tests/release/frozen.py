"""Where the frozen files lie, and the commands of the stored runs."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tests.helpers.support import ROOT, Machine

RELEASE = "e16f598"
NAMES = Path(__file__).with_name(f"{RELEASE}-names.txt")
# In an archive, so that no formatter and no search-and-replace can reach them.
SCRIPTS = Path(__file__).with_name(f"{RELEASE}-scripts.zip")
STORED = ROOT / "tests" / "stored" / RELEASE

LIGHTNING = "docs/new_model_lightning.py"
LOGS = "output/safe/logs.zip"  # where that block delivers


@dataclass
class Recipe:
    script: str
    flags: str
    stop: int = 0  # the step at which the stored run stopped; 0: it finished
    has_eval: bool = True

    def machine(self, folder, scripts):
        return Machine(folder, scripts / self.script, self.flags.split())


# Each unfinished run stops within its second epoch, so it holds a history, a best and partial sums.
RECIPES = {
    "toy": Recipe("tests/toy.py", "--data_url data", stop=13),
    "toy-finished": Recipe("tests/toy.py", "--epoch_size 1", has_eval=False),
    "lenet": Recipe("train_lenet_ms.py", "--epoch_size 2 --batch_size 200 --steps_per_call 1", stop=30),
    "lenet-finished": Recipe(
        "train_lenet_ms.py", "--epoch_size 1 --batch_size 200 --steps_per_call 1", has_eval=False
    ),
    "pytorch": Recipe("docs/new_model_pytorch.py", "", stop=40, has_eval=False),
    "keras": Recipe(
        "train_keras.py",
        "--data_url data --encoder resnet18 --imagenet false --image_size 32 --embedding_size 4 "
        "--hidden_size 4 --val_share 0.25 --epoch_size 3 --batch_size 4 --lr 0.01",
        stop=8,
    ),
}


def listed(kind):
    """The frozen lines of one kind: module, name, flag or command."""
    lines = (line.partition(" ") for line in NAMES.read_text().splitlines())
    return [rest for first, _, rest in lines if first == kind]


def unpack_scripts(folder):
    with zipfile.ZipFile(SCRIPTS) as archive:
        archive.extractall(folder)
    return folder


def evaluate(machine):
    output = machine.run("--mode", "eval", "--ckpt_load_name", "checkpoint")
    return json.loads(output.splitlines()[-1])


def lightning_weights(logs):
    """The weights with which the documented block ends, as one list."""
    import torch  # slow, and only this needs it

    with zipfile.ZipFile(logs) as archive, archive.open("checkpoints/epoch=3-step=128.ckpt") as file:
        state = torch.load(file, weights_only=True)["state_dict"]
    return torch.cat([tensor.flatten() for tensor in state.values()]).tolist()
