"""Each rank stores its own shard, on machines that share no disk."""

import json
import re
import shutil

import pytest
import torch

from common.storage import open_store
from tests.harness.launchers import with_two_ranks
from tests.harness.support import DOUBLES, ROOT, Machine, assert_survives_kills, flip_a_bit, runs
from tests.programs import sharded
from tools.compare import outcome

pytestmark = pytest.mark.xdist_group("forked")


@pytest.fixture
def cluster(forked):
    def make(name, sharding="fsdp"):
        machine = forked(name, ROOT / "tests/programs/sharded.py")
        machine.places[1] = machine.local / "{rank}"
        machine.env["SHARDING"] = sharding
        return machine

    return make


@pytest.fixture
def expected(cluster):
    machine = cluster("unbroken")
    machine.run()
    return machine.outcome()


def sets_in(folder):
    return sorted(path.name for path in (folder / "checkpoint/shards").iterdir())


@pytest.mark.parametrize("sharding", ["fsdp", "zero"])
def test_every_kind_of_stop_ends_identical(cluster, sharding):
    straight, broken = cluster("straight", sharding), cluster("broken", sharding)
    straight.run()
    broken.flags = ["--save_every_steps", 2]
    for fault, status, resumed in (
        ("1 4 9", 1, ""),
        ("1 5 15", 143, 2),
        ("1 9 upload", 1, 5),
        ("0 14 9", 1, 8),
    ):
        said = broken.run(env={"FAULT": fault}, status=status)
        assert not resumed or f"from step {resumed}," in said
        broken.wipe()
    said = broken.run()
    assert broken.outcome() == straight.outcome()
    assert broken.result()["exact"] and broken.result()["resumes"]["checked"] >= 2
    assert f"rank 0 ends with {broken.result()['best']['error']}" in said
    assert len(sets_in(broken.store)) == 3  # the last two and the best


@pytest.mark.long
@pytest.mark.parametrize("sharding", ["fsdp", "zero"])
def test_other_numbers_of_ranks_go_on_from_the_same_state(cluster, sharding):
    machine = cluster("machine", sharding)
    machine.run("--stop_after_steps", 6)
    said = machine.run("--mode", "eval", "--ckpt_load_name", "checkpoint", env={"RANKS": "1"})
    scores = json.loads(next(line for line in said.splitlines() if line.startswith("{")))
    assert scores["error"] == machine.result()["metrics"]["error"]

    def state_at_start(source, name, ranks):
        machine.wipe()
        flags = "--ckpt_load_name", source, "--ckpt_save_name", name, "--stop_after_steps", 1
        return set(re.findall(r"state -?\d+\.\d{9}", machine.run(*flags, env={"RANKS": ranks})))

    (state,) = state_at_start("checkpoint", "two", "2")
    assert state_at_start("checkpoint", "three", "3") == state_at_start("checkpoint", "one", "1") == {state}
    assert machine.result("two")["exact"] and "ranks was 2" in machine.result("three")["inexact_reason"]
    assert state_at_start("one", "one-two", "2") == state_at_start("one", "one-one", "1")


@pytest.mark.long
def test_the_tools_a_fork_and_a_damaged_shard(cluster, expected, tmp_path):
    machine = cluster("machine")
    machine.run("--stop_after_steps", 14)
    newest = machine.store / "checkpoint/shards" / sets_in(machine.store)[-1]
    flip_a_bit(newest / "1/weights/pieces.pth")
    assert "1/weights/pieces.pth fails its checksum" in runs("verify", machine.store, status=1)
    machine.wipe()
    said = machine.run()
    assert "fails its checksum" in said and "from step 12" in said and machine.outcome() == expected

    machine.run("--ckpt_load_name", "checkpoint", "--resume_from", "best", "--ckpt_save_name", "fork")
    assert machine.outcome("fork") == expected
    runs("prune", machine.store, "checkpoint", "--yes")
    assert "DAMAGED" not in runs("verify", machine.store) and len(sets_in(machine.store)) == 2

    assert not list(machine.store.glob("**/model_best.pth")) and not list(machine.store.glob("*.pth"))
    runs("pull", machine.store, "checkpoint", tmp_path / "pulled")
    net = sharded.network()
    net.load_state_dict(torch.load(tmp_path / "pulled/checkpoint.pth", weights_only=True)["state_dict"])
    torch.manual_seed(0)
    x = torch.randn(48, 4)
    assert (net.eval()(x) - x.sum(1, keepdim=True)).square().mean().item() == machine.result()["best"][
        "error"
    ]

    runs("pull", machine.store, "checkpoint", tmp_path / "last", "--weights", "last")
    net.load_state_dict(torch.load(tmp_path / "last/checkpoint.pth", weights_only=True)["state_dict"])
    assert (net(x) - x.sum(1, keepdim=True)).square().mean().item() == machine.result()["metrics"]["error"]


@pytest.mark.long
def test_in_a_bucket_each_rank_fetches_only_its_own(cluster, expected, bucket):
    machine = cluster("machine")
    machine.places[-1] = bucket.url
    machine.env |= bucket.env
    machine.run("--stop_after_steps", 8)
    machine.wipe()
    bucket.requests.clear()
    machine.run("--stop_after_steps", 1)
    fetched = [path for path in bucket.paths("GET") if path.endswith("pieces.pth")]
    assert len(fetched) == len(set(fetched)) == 4
    machine.run()
    assert outcome(machine.trial(open_store(bucket.url)).newest()) == expected


@pytest.mark.campaign
def test_through_moxing(cluster, expected, moxing, tmp_path):
    machine = Machine(tmp_path / "machine", ROOT / "tests/programs/sharded.py")
    machine.places = ["--output_dir", machine.local / "{rank}", "--train_url", "obs://bucket/job"]
    machine.env |= {"SHARDING": "fsdp", "PYTHONPATH": f"{ROOT}:{DOUBLES}", "OMP_NUM_THREADS": "1"}
    machine.store = moxing / "bucket/job"
    machine.run("--stop_after_steps", 8)
    machine.wipe()
    machine.run()
    assert machine.outcome() == expected


@pytest.mark.long
def test_folders_that_a_platform_syncs_from_each_node(cluster, expected, tmp_path):
    machine = cluster("machine")
    machine.places = ["--train_url", machine.local / "{rank}"]
    machine.flags = ["--save_every_steps", 2]
    assert "a folder that all machines share" in machine.run(status=2)
    machine.env["MA_JOB_DIR"] = str(tmp_path)
    for flags in (["--stop_after_steps", 9], []):
        machine.wipe()
        for rank in "01" if flags == [] else "":
            shutil.copytree(machine.store, machine.local / rank)
        machine.run(*flags)
        for rank in "01":
            shutil.copytree(machine.local / rank, machine.store, dirs_exist_ok=True)
    assert machine.outcome() == expected


def test_what_cannot_be_saved_is_refused_before_the_first_step(cluster):
    machine = cluster("machine", "fsdp1")
    assert "FullyShardedDataParallel cannot be saved" in machine.run(status=2)
    assert not list(machine.store.glob("checkpoint/checkpoints"))


@pytest.mark.campaign
def test_the_sharded_example_survives_kills(tmp_path):
    flags = ["--sharded", "--steps", 30, "--eval_every", 10, "--save_every_steps", 4]
    straight, killed = (
        Machine(tmp_path / name, ROOT / "examples/train_torch_gpt.py", flags) for name in "ab"
    )
    with_two_ranks(straight, "torchrun")
    disks = with_two_ranks(killed, "torchrun")
    straight.run()
    assert_survives_kills(killed.trial(disks=disks), straight.outcome(), kills=2)
