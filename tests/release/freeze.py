"""Make the frozen files from a checkout of the release. They are never made from later code.

git worktree add CHECKOUT e16f598
python -m tests.release.freeze CHECKOUT WORK

WORK must not exist. Runs record their paths, so choose a neutral one, such as /tmp/run.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from PIL import Image

from tests.helpers.support import Machine
from tests.release import frozen, names

WRITE_CAPTIONS = """
from pathlib import Path
from common.tasks.captions import sample
sample.write(Path("data"), 16)
"""

# Logs, pictures and the copy of the best weights are made again, and no test reads the stored ones.
LEFT_OUT = ("*tfevents*", "train.log", "curves.png", "predictions.*", "best.*")
SCRATCH = ("local", "cache", "kernel_meta", "rank_*")


def python(release, folder, *words):
    env = os.environ | {"PYTHONPATH": str(release)}
    return subprocess.check_output([sys.executable, *words], cwd=folder, env=env, text=True)


def freeze_scripts(release):
    paths = [*release.glob("train_*.py"), release / "examples/train_torch_cls.py", release / "tests/toy.py"]
    # Bytes, since a run records the digest of its script.
    contents = {path.relative_to(release).as_posix(): path.read_bytes() for path in paths}
    with zipfile.ZipFile(frozen.SCRIPTS, "w") as archive:
        for name, content in sorted((contents | names.code_blocks(release)).items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # with a fixed date


def write_data(release, name, folder):
    """Data is stored with its run, since another Pillow may write other bytes."""
    if name == "toy":
        (folder / "data").mkdir()
        (folder / "data/seed").write_text("1")
    if name == "keras":
        python(release, folder, "-c", WRITE_CAPTIONS)
        for path in folder.glob("data/images/*"):
            Image.open(path).resize((8, 8)).save(path)


def outputs(store):
    """The files that the manual names. Checkpoints, caches and events have names that vary."""
    paths = [*store.glob("[!.]*"), *store.glob("checkpoint/[!.]*")]
    named = [path for path in paths if path.is_file() and "tfevents" not in path.name]
    return sorted(path.relative_to(store).as_posix() for path in named)


def freeze_run(release, scripts, work, name):
    recipe = frozen.RECIPES[name]

    def train(folder, *flags):
        machine = recipe.machine(folder, scripts)
        machine.env["PYTHONPATH"] = str(release)
        write_data(release, name, folder)
        machine.run(*flags)
        return machine

    unbroken = train(work / f"{name}-unbroken")
    expected = {
        "rows": unbroken.rows(),
        "result": unbroken.result(),
        "outputs": outputs(unbroken.store),
    }
    stored = train(work / name, "--stop_after_steps", recipe.stop) if recipe.stop else unbroken
    shutil.copytree(stored.folder, frozen.STORED / name, ignore=shutil.ignore_patterns(*LEFT_OUT, *SCRATCH))
    if recipe.has_eval:
        expected["eval"] = frozen.evaluate(stored)
    return expected


def freeze_lightning(release, scripts, work):
    def train(folder, script):
        machine = Machine(folder, script)
        machine.env["PYTHONPATH"] = str(release)
        machine.run()
        return folder / frozen.LOGS

    # The documented block has no flag that stops it early.
    code = (scripts / frozen.LIGHTNING).read_text()
    shortened = work / "shortened.py"
    shortened.write_text(code.replace("Trainer(max_epochs=4", "Trainer(max_epochs=2"))
    (frozen.STORED / "lightning").mkdir()
    shutil.copy(train(work / "lightning", shortened), frozen.STORED / "lightning")
    return frozen.lightning_weights(train(work / "lightning-unbroken", scripts / frozen.LIGHTNING))


def main(release, work):
    work.mkdir()
    frozen.NAMES.write_text(python(release, work, names.__file__, release))
    freeze_scripts(release)
    scripts = frozen.unpack_scripts(work / "scripts")
    shutil.rmtree(frozen.STORED, ignore_errors=True)
    expected = {name: freeze_run(release, scripts, work, name) for name in frozen.RECIPES}
    expected["lightning"] = freeze_lightning(release, scripts, work)
    (frozen.STORED / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    shutil.rmtree(work)  # so that no test can lean on a path that a run recorded


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
