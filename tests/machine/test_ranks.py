"""What ranks must agree on, with the toy as several real processes."""

import json
import shutil

import pytest

from tests.harness.launchers import run_two, with_two_ranks
from tests.harness.platforms import on_qizhi
from tests.harness.support import Machine, free_port


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/seed").write_text("1")
    return tmp_path / "data"


def test_one_ranks_time_limit_stops_both_and_a_slow_rank_makes_no_second_commit(toy):
    run_two(toy, second=["--max_minutes", 0.001, "--pause", 0.5])
    assert toy.result()["step"] == 1 and len(toy.checkpoints()) == 1


def test_every_rank_hears_of_a_refusal(toy, data):
    assert all("differ in their data" in said for said in run_two(toy, second=["--data_url", data], status=2))
    assert all(
        "no run or weights file" in said for said in run_two(toy, ["--ckpt_load_name", "absent"], status=2)
    )


def test_qizhi_is_prepared_once_for_a_node_and_the_wait_has_a_limit(toy, tmp_path, moxing, data):
    on_qizhi(toy, "MOXING", moxing, data)
    (tmp_path / "faults.json").write_text(json.dumps({"hang_once": True}))
    toy.flags = ["--prepare_minutes", 0.01]
    assert all("rank 0 is not ready" in said for said in run_two(toy, status=1))  # rank 1 fetched nothing
    assert not list((tmp_path / "disk/dataset").iterdir())
    toy.flags = []
    run_two(toy)
    assert toy.result()["step"] == 15


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_mpirun_makes_one_run_of_two_ranks(toy):
    with_two_ranks(toy, "mpirun")
    toy.run("--stop_after_steps", 7)
    toy.wipe()
    assert toy.run().count("Ranks: 2") == 1
    straight = Machine(toy.folder / "straight")
    run_two(straight)
    assert toy.outcome()[0] == straight.outcome()[0] and len(toy.trial().jobs()) == 2


def test_two_modelarts_nodes_make_one_run(toy):
    nodes = {"MA_NUM_HOSTS": "2", "VC_WORKER_HOSTS": "127.0.0.1,second", "MASTER_PORT": str(free_port())}
    machines = toy, toy.other_disk("second")
    jobs = [machine.start(env={**nodes, "VC_TASK_INDEX": str(node)}) for node, machine in enumerate(machines)]
    assert [bool(toy.end(job)) for job in jobs] == [True, False]
    assert toy.result()["step"] == 15 and not machines[1].local.exists()
