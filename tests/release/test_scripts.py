"""The release's scripts find all that they use. test_stored_runs.py trains with some of them."""

import pkgutil
import runpy
import zipfile
from operator import attrgetter

import pytest

from common.args import parse
from common.run import Run
from tests.helpers.support import Machine
from tests.release import frozen, names

pytestmark = pytest.mark.xdist_group("release-imports")

with zipfile.ZipFile(frozen.SCRIPTS) as archive:
    CODE = {name: archive.read(name).decode() for name in archive.namelist()}

# The toy's --die_at reaches behind `Run`, which was never offered.
PRIVATE = "run._session"


def missing(paths, look_up):
    for path in sorted(paths):
        try:
            look_up(path)
        except (ImportError, AttributeError):
            yield path


def used_on(variable):
    """Every `variable.a.b` in any of the scripts, without the variable."""
    chains = {chain for code in CODE.values() for chain in names.chains(code)}
    public = [chain for chain in chains if not chain.startswith(PRIVATE)]
    return {chain.partition(".")[2] for chain in public if chain.startswith(f"{variable}.")}


@pytest.mark.parametrize("name", CODE)
def test_script_finds_what_it_uses_on_our_modules(scripts, name):
    paths = names.reached(CODE[name])
    assert paths
    assert list(missing(paths, pkgutil.resolve_name)) == []
    if not name.startswith("docs/"):  # importing one of those would train
        assert callable(runpy.run_path(str(scripts / name))["main"])


def test_a_run_has_all_that_the_scripts_use(scripts, tmp_path):
    toy = runpy.run_path(str(scripts / "tests/toy.py"))
    cfg = parse(toy["ToyConfig"], ["--output_dir", str(tmp_path / "local"), "--input", str(scripts)])
    paths = used_on("run")
    assert "record.finished" in paths
    with Run(cfg) as run:
        run.resume(toy["Model"](cfg))
        gone = list(missing(paths, lambda path: attrgetter(path)(run)))
    assert gone == []


def test_a_solver_has_all_that_the_scripts_use(scripts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    solver = runpy.run_path(str(scripts / "docs/solver_the_solver.py"))["solver"]
    assert (tmp_path / "output/model_best.pth").is_file()
    paths = used_on("solver")
    assert "model.train" in paths
    assert list(missing(paths, lambda path: attrgetter(path)(solver))) == []


# The other two loops of the manual continue stored runs, in test_stored_runs.py.
@pytest.mark.parametrize("framework", ["mindspore", "keras"])
def test_documented_loop_trains(scripts, tmp_path, framework):
    machine = Machine(tmp_path, scripts / f"docs/new_model_{framework}.py")
    # Not `machine.run`, which allows no traceback: MindSpore prints a harmless one under NumPy 2.
    process = machine.start("--epoch_size", 1)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert machine.result()["status"] == "finished"
    assert [row["epoch"] for row in machine.rows()] == [1]
