"""tools/check_platform.py, as a job's boot file."""

import importlib.metadata
import shutil

import pytest

from common.storage import open_store
from tests.harness.launchers import with_two_ranks
from tests.harness.platforms import on_qizhi
from tests.harness.s3_server import SECRET
from tests.harness.support import ROOT, Machine, free_port


@pytest.fixture
def job(tmp_path):
    machine = Machine(tmp_path, ROOT / "tools/check_platform.py")
    machine.env["GLOO_SOCKET_IFNAME"] = "lo"
    return machine


def verdicts(report):
    return {line[6:].partition(":")[0]: line[:4] for line in report.splitlines() if line[4:6] == "  "}


def report_of(machine):
    return (machine.store / "platform-report.log").read_text()


def without_training(machine):
    """Its framework fails at once, which is quick."""
    (machine.folder / "broken").mkdir()
    (machine.folder / "broken/mindspore.py").write_text("raise OSError('no driver')\n")
    machine.env["PYTHONPATH"] = f"{machine.folder / 'broken'}:{machine.env['PYTHONPATH']}"


@pytest.mark.long
def test_on_modelarts(job, tmp_path, bucket):
    (tmp_path / "input").mkdir()
    job.places = []
    job.env |= {"MA_JOB_DIR": str(tmp_path), "train_url": bucket.url, "data_url": str(tmp_path / "input")}
    job.env["PYTHONPATH"] = ""
    said = job.run("--device_target", "CPU")
    found, store = verdicts(said), open_store(bucket.url)
    assert [title for title in found if found[title] != "PASS"] == ["earlier job", "devices", "weights"]
    assert found["overflow"] == found["kill and resume"] == "PASS" and "in mixed precision" in said
    assert "MB/s" in said and "Predownload" in said
    assert sorted(store.list()) == ["platform-check/left/mark.json", "platform-report.log"]

    bucket.fault = lambda method, path: 403 if method == "DELETE" else None
    said = job.run(status=1)
    report = store.read("platform-report.log").decode()
    assert "FAIL  destination: cannot delete" in report and SECRET not in report + said


def test_a_second_job_on_qizhi_finds_what_the_first_one_left(job, moxing):
    on_qizhi(job, "MOXING", moxing)
    without_training(job)
    said = job.run(status=1)
    assert f"c2net: version {importlib.metadata.version('c2net')}, MOXING" in said
    assert "NOTE  earlier job" in said and "reuse last result" in said
    assert "FAIL  training: mindspore cannot train here (OSError: no driver)" in report_of(job)

    # "Reuse last result" copies the output to the new job's own folder, without some names.
    shutil.copytree(job.store, moxing / "bucket/next", ignore=shutil.ignore_patterns("*.txt", "*README"))
    job.wipe()
    assert "PASS  earlier job" in job.run(env={"OUTPUT_URL": "s3:///bucket/next/"}, status=1)
    job.wipe()
    assert "NOTE  earlier job" in job.run(env={"OUTPUT_URL": "s3:///bucket/other/"}, status=1)


@pytest.mark.campaign
@pytest.mark.parametrize(("launcher", "framework"), [("torchrun", "torch"), ("msrun", "mindspore")])
def test_it_trains_on_all_ranks(job, launcher, framework):
    with_two_ranks(job, launcher)
    job.run("--framework", framework)
    report = report_of(job)
    assert "overflowed on rank 1, and was skipped" in report and "all 2 ranks ended with the same" in report
    assert verdicts(report)["kill and resume"] == "PASS"


@pytest.mark.campaign
def test_it_uses_each_card_of_a_modelarts_node(job):
    job.run("--framework", "torch", env={"MA_NUM_GPUS": "2"})
    assert "all 2 ranks ended with the same" in report_of(job)


@pytest.mark.long
def test_it_trains_with_keras(job):
    found = verdicts(job.run("--framework", "tensorflow"))
    assert found["overflow"] == found["kill and resume"] == "PASS"


@pytest.mark.campaign
def test_it_catches_ranks_that_part_at_an_overflow(job, tmp_path):
    """On these 910A cards, nothing tells the other ranks of an overflow."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'PROBE' in os.environ and sys.argv != ['-c']:\n"
        "    from tests.doubles.cards import ascend_910a as card\n"
        "    card.install()\n"
        "    card.backend.devices.ops = type(os)('ops')\n"
        "    vars(card.backend.devices.ops).update(vars(card.ops), AllReduce=card.nn.Identity)\n"
    )
    job.env |= {"PYTHONPATH": f"{tmp_path}:{ROOT}", "RANK_SIZE": "2", "MASTER_PORT": str(free_port())}
    first, second = (job.start(env={"RANK_ID": rank}) for rank in "01")
    assert "FAIL  weights: those of rank 1 differ" in job.end(first, status=1)
    job.end(second)
