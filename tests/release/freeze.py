"""Make the frozen files from a checkout of the latest release. They are never made from later code.

git worktree add CHECKOUT 08a2f58
python -m tests.release.freeze CHECKOUT WORK

WORK must not exist. Runs record their paths, so choose a neutral one, such as /tmp/run.
"""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from tests.helpers.support import Machine
from tests.release import frozen

# Data is stored with its run, since another Pillow may write other bytes.
WRITE_DATA = """
from pathlib import Path
from PIL import Image
from safetensors.torch import save_file
import torch
from common.tasks.captions import sample as captions
from common.tasks.segmentation import sample as segmentation
from common.tasks.text import sample as text
from train_torch_seg import ResNet18

segmentation.write(Path("segmentation-data"), 6)

for path in text.write(Path("dbnet-data"), {"train": 4, "val": 2}).rglob("*.txt"):
    path.write_text(path.read_text().replace("\\n", "出口\\n"), encoding="gbk")

table = captions.write(Path("keras-data"), 16) / "captions.csv"
table.write_text(table.read_text().replace("disc", "圆盘"), encoding="gbk")
for path in table.parent.glob("images/*"):
    Image.open(path).resize((8, 8)).save(path)

# Blocks of zeros get no gradient, so they stay zeros. The first convolution and the decoder still learn.
torch.manual_seed(0)
weights = ResNet18().state_dict()
for name, tensor in weights.items():
    if name.startswith("layer") and tensor.ndim == 4:
        tensor.zero_()
save_file(weights, "zeros.safetensors")
"""

# Pictures and events are made again, and no test reads the stored ones.
LEFT_OUT = ("*tfevents*", "*/curves.png", "*/predictions.*")


def code_blocks(release):
    """The manual's Python blocks that are complete programs, each named after its page."""
    blocks = {}
    for page in ("new-model", "own-code", "reference", "solver"):
        found = re.findall(r"(?ms)^```python\n(import .*?)^```", (release / f"docs/{page}.md").read_text())
        names = ("pytorch", "mindspore", "keras", "lightning") if page == "new-model" else "1234"
        blocks |= {f"docs/{page.replace('-', '_')}_{name}.py": code for name, code in zip(names, found)}
    return blocks


def freeze_scripts(release):
    paths = [*release.glob("train_*.py"), *release.glob("examples/*.*")]
    # Bytes, since a run records the digest of its script.
    contents = {path.relative_to(release).as_posix(): path.read_bytes() for path in paths}
    with zipfile.ZipFile(Path(__file__).with_name(f"{frozen.LATEST}-scripts.zip"), "w") as archive:
        for name, content in sorted((contents | code_blocks(release)).items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # with a fixed date


def describe(machine, name="checkpoint"):
    """The outputs are the files that the manual names. Checkpoints, caches and events have names that vary."""
    paths = [*machine.store.glob(f"{name}.*"), *machine.store.glob(f"{name}/[!.]*")]
    named = [path for path in paths if path.is_file() and "tfevents" not in path.name]
    outputs = sorted(path.relative_to(machine.store).as_posix() for path in named)
    return {"rows": machine.rows(name), "result": machine.result(name), "outputs": outputs}


def pack(machine, name):
    def kept(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return None if any(fnmatch.fnmatch(member.name, pattern) for pattern in LEFT_OUT) else member

    with tarfile.open(frozen.ARCHIVES / f"{name}.tar.xz", "w:xz", preset=2) as archive:
        for folder in ("data", "store"):
            if (machine.folder / folder).exists():
                archive.add(machine.folder / folder, folder, filter=kept)


def released(machine, release):
    machine.env["PYTHONPATH"] = str(release)
    return machine


def freeze_run(release, scripts, work, name):
    recipe = frozen.RECIPES[name]

    def train(stored_name, *flags):
        machine = released(recipe.machine(work / stored_name, scripts), release)
        if (work / f"{name}-data").exists():
            shutil.copytree(work / f"{name}-data", machine.folder / "data")
        machine.run(*flags)
        pack(machine, stored_name)
        return machine

    train(name, "--stop_after_steps", recipe.stop)
    finished = train(f"{name}-finished")
    expected = describe(finished)
    if recipe.has_eval:
        expected["eval"] = frozen.evaluate(finished)
    return expected


def freeze_fork(release, scripts, work):
    stopped, unbroken = (
        released(frozen.unpack_run("own-loop-finished", work / name, scripts), release)
        for name in ("fork", "fork-finished")
    )
    stopped.run(*frozen.FORK, "--stop_after_steps", frozen.FORK_STOP)
    pack(stopped, "fork")
    unbroken.run(*frozen.FORK)
    return describe(unbroken, "fork")


def freeze_lightning(release, scripts, work):
    def train(folder, script):
        released(Machine(folder, script), release).run()
        return folder / frozen.LOGS

    # The documented block has no flag that stops it early.
    code = (scripts / frozen.LIGHTNING).read_text()
    shortened = work / "shortened.py"
    shortened.write_text(code.replace("Trainer(max_epochs=4", "Trainer(max_epochs=2"))
    shutil.copy(train(work / "lightning", shortened), frozen.ARCHIVES)
    return frozen.lightning_weights(train(work / "lightning-unbroken", scripts / frozen.LIGHTNING))


def main(release, work):
    work.mkdir()
    frozen.ARCHIVES.mkdir()
    freeze_scripts(release)
    scripts = frozen.unpack_scripts(frozen.LATEST, work / "scripts")
    environment = os.environ | {"PYTHONPATH": str(release)}
    subprocess.run([sys.executable, "-c", WRITE_DATA], cwd=work, env=environment, check=True)
    expected = {name: freeze_run(release, scripts, work, name) for name in frozen.RECIPES}
    expected["fork"] = freeze_fork(release, scripts, work)
    expected["lightning"] = freeze_lightning(release, scripts, work)
    (frozen.ARCHIVES / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    shutil.rmtree(work)  # so that no test can lean on a path that a run recorded


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
