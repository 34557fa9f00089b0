"""Make the frozen files from a checkout of the latest release. They are never made from later code.

git worktree add CHECKOUT 1052d07
python -m tests.release.freeze CHECKOUT WORK

WORK must not exist. Runs record their paths, so choose a neutral one, such as /tmp/run.
"""

import fnmatch
import json
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

from tests.harness.support import Machine
from tests.release import frozen, latest

# Pictures and events are made again, and no test reads the stored ones.
LEFT_OUT = ("*tfevents*", "*/curves.png", "*/predictions.*")
BLOCKS = {
    "own-model": ("pytorch", "sharded", "mindspore", "keras", "lightning"),
    "reference/calls": ("load", "state", "solver"),
}


def code_blocks(release):
    """The manual's Python blocks that are complete programs, each named after its page."""
    blocks = {}
    for page, names in BLOCKS.items():
        found = re.findall(r"(?ms)^```python\n(import .*?)^```", (release / f"docs/{page}.md").read_text())
        stem = Path(page).name.replace("-", "_")
        blocks |= {f"docs/{stem}_{name}.py": code for name, code in zip(names, found)}
    return blocks


def freeze_scripts(release):
    paths = [*release.glob("train_*.py"), release / "config.py", *release.glob("examples/*.*")]
    # Bytes, since a run records the digest of its script.
    contents = {path.relative_to(release).as_posix(): path.read_bytes() for path in paths}
    with zipfile.ZipFile(Path(__file__).with_name(f"{latest.RELEASE}-scripts.zip"), "w") as archive:
        for name, content in sorted((contents | code_blocks(release)).items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # with a fixed date


def describe(machine):
    """The outputs are the files that the manual names. Checkpoints, caches and events have names that vary."""
    paths = [*machine.store.glob("checkpoint.*"), *machine.store.glob("checkpoint/[!.]*")]
    named = [path for path in paths if path.is_file() and "tfevents" not in path.name]
    outputs = sorted(path.relative_to(machine.store).as_posix() for path in named)
    return {"rows": machine.rows(), "result": machine.result(), "outputs": outputs}


def pack(machine, name):
    def kept(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return None if any(fnmatch.fnmatch(member.name, pattern) for pattern in LEFT_OUT) else member

    with tarfile.open(latest.ARCHIVES / f"{name}.tar.xz", "w:xz", preset=2) as archive:
        archive.add(machine.store, "store", filter=kept)


def released(machine, release):
    machine.env["PYTHONPATH"] = str(release)
    return machine


def freeze_run(release, scripts, work, name):
    recipe = latest.RECIPES[name]

    def train(stored_name, *flags):
        machine = released(recipe.machine(work / stored_name, scripts), release)
        machine.run("--keep_last", 1, *flags)
        pack(machine, stored_name)
        return machine

    train(name, "--stop_after_steps", recipe.stop)
    return describe(train(f"{name}-finished"))


def freeze_lightning(release, scripts, work):
    def train(folder, script):
        released(Machine(folder, script), release).run()
        return folder / frozen.LOGS

    # The documented block has no flag that stops it early.
    code = (scripts / latest.LIGHTNING).read_text()
    shortened = work / "shortened.py"
    shortened.write_text(code.replace("Trainer(max_epochs=4", "Trainer(max_epochs=2"))
    shutil.copy(train(work / "lightning", shortened), latest.ARCHIVES)
    return frozen.lightning_weights(train(work / "lightning-unbroken", scripts / latest.LIGHTNING))


def main(release, work):
    work.mkdir()
    latest.ARCHIVES.mkdir()
    freeze_scripts(release)
    scripts = frozen.unpack_scripts(latest.RELEASE, work / "scripts")
    expected = {name: freeze_run(release, scripts, work, name) for name in latest.RECIPES}
    expected["lightning"] = freeze_lightning(release, scripts, work)
    (latest.ARCHIVES / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    shutil.rmtree(work)  # so that no test can lean on a path that a run recorded


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
