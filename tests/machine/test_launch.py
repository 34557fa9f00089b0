"""What each launcher and platform says about a process, and how the ranks meet."""

import json
import os
import signal
import socket

import psutil
import pytest

from common import __version__
from common.errors import JobError, UserError
from common.run.machine import launch, network
from common.run.machine.launch import Launch, find_launch
from common.settings import Settings
from common.storage.threads import in_background
from tests.harness.support import Machine, free_port, wait_until

MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
PER_DEVICE = {"RANK_ID": "9", "RANK_SIZE": "16", "ASCEND_DEVICE_ID": "1"}


def launch_with(monkeypatch, variables, **flags):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    cfg = Settings()
    cfg.platform_flags = flags
    return find_launch(cfg)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("", 0, 1, 0, "127.0.0.1")),
        ({**MPI, "MASTER_ADDR": "first"}, ("mpirun", 3, 4, 1, "first")),
        (
            {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0", **PER_DEVICE},
            ("torchrun", 2, 4, 0, "127.0.0.1"),
        ),
        ({**PER_DEVICE, "VC_WORKER_HOSTS": "a,b"}, (launch.PER_DEVICE, 9, 16, 1, "a")),
        (
            {**PER_DEVICE, "VC_WORKER_HOSTS": "a", "MA_NUM_HOSTS": "1"},
            (launch.PER_DEVICE, 9, 16, 1, "127.0.0.1"),
        ),
        (
            {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "first"},
            ("torchrun", 1, 2, 0, "127.0.0.1"),
        ),
        ({"MA_NUM_GPUS": "8", "VC_WORKER_HOSTS": "a"}, ("", 0, 1, 0, "127.0.0.1")),
        (
            {"MA_NUM_HOSTS": "2", "VC_TASK_INDEX": "1", "VC_WORKER_HOSTS": "a,b"},
            (launch.PER_NODE, 1, 2, 0, "a"),
        ),
        (
            {
                **PER_DEVICE,
                "MS_ROLE": "MS_WORKER",
                "MS_WORKER_NUM": "10",
                "DEVICE_ID": "5",
                "MS_SCHED_HOST": "s",
            },
            ("msrun", 9, 10, 5, "s"),
        ),
    ],
)
def test_each_launcher(monkeypatch, variables, expected):
    assert launch_with(monkeypatch, variables)[:5] == expected


def test_modelarts_flags_count_nodes(monkeypatch):
    found = launch_with(monkeypatch, {}, init_method="tcp://first:6666", rank="1", world_size="2")
    assert found == (launch.PER_NODE, 1, 2, 0, "first", 6666)


def test_the_rank_table_names_rank_0s_machine(monkeypatch, tmp_path):
    servers = [{"server_id": f"host{rank}", "device": [{"rank_id": str(rank)}]} for rank in (8, 0)]
    (tmp_path / "table.json").write_text(json.dumps({"server_list": servers}))
    assert (
        launch_with(monkeypatch, {**PER_DEVICE, "RANK_TABLE_FILE": tmp_path / "table.json"}).host == "host0"
    )


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({**MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "MASTER_ADDR"),
        ({"RANK_ID": "2", "RANK_SIZE": "2"}, "rank 2 of 2"),
        ({"RANK_ID": "first"}, "RANK_ID is 'first'"),
        ({**PER_DEVICE, "RANK_TABLE_FILE": os.devnull}, "rank table"),
    ],
)
def test_variables_that_make_no_sense(monkeypatch, variables, message):
    with pytest.raises(UserError, match=message):
        launch_with(monkeypatch, variables)


@pytest.mark.parametrize("variables", [{"ASCEND_DEVICE_ID": "0"}, {"MA_JOB_DIR": "job", "MA_NUM_GPUS": "1"}])
def test_a_job_with_an_accelerator_does_not_train_on_the_cpu(toy, variables):
    toy.flags, toy.env = ["--data_url", "sample", "--epoch_size", 1], toy.env | variables
    assert "would run on the CPU" in toy.run(status=2)
    assert f"Device: CPU. Ranks: 1. Destination: {toy.store}\n" in toy.run("--device_target", "CPU")


def test_each_job_prints_the_version_and_each_checkpoint_records_it(toy):
    assert toy.run().startswith(f"resumable-training {__version__}. ")
    manifests = [json.loads(path.read_text()) for path in toy.store.rglob("manifest.json")]
    assert {manifest["version"] for manifest in manifests} == {__version__}


def test_a_laptops_gpu_is_only_a_warning(monkeypatch, tmp_path, capsys):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(launch, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    launch.check_device("CPU", Settings())
    assert "warning: this job was given a GPU" in capsys.readouterr().err


def test_several_processes_without_a_setup_are_refused(toy):
    toy.script = toy.folder / "mine.py"
    toy.script.write_text("from common.run import Run\nwith Run():\n    pass\n")
    assert "nothing averages their gradients" in toy.run(env={"MA_NUM_HOSTS": "2"}, status=2)


def start_ranks(toy, count, *flags, last=()):
    group = {"RANK_SIZE": str(count), "MASTER_PORT": str(free_port())}
    return [
        toy.start(*flags, *(last if rank == count - 1 else ()), env={**group, "RANK_ID": str(rank)})
        for rank in range(count)
    ]


def test_a_rank_that_dies_is_named_by_all_and_the_run_resumes(toy):
    *others, last = start_ranks(toy, 3, last=["--die_at", 5])
    toy.end(last, status=-9)
    assert all("lost contact with rank 2" in toy.end(rank, status=1) for rank in others)
    said = [toy.end(rank) for rank in start_ranks(toy, 3)]
    straight = Machine(toy.folder / "straight")
    for rank in start_ranks(straight, 3):
        straight.end(rank)
    # The toy averages no gradients, so only rank 0's files can be compared.
    assert "from step 3" in said[0] and toy.outcome()[0] == straight.outcome()[0]


def test_a_rank_that_fails_is_named(toy):
    first, second = start_ranks(toy, 2, last=["--note", "/dev/full"])
    toy.end(second, status=1)
    assert "rank 1 failed: No space left" in toy.end(first, status=1)


@pytest.mark.long
def test_a_stuck_and_a_frozen_rank_are_named(toy):
    first, second = start_ranks(toy, 2, "--stall_minutes", 0.08, last=["--hang_at", 7, "--stall_minutes", 9])
    assert "rank 1 is in hang (toy.py:" in toy.end(first, status=1)
    second.kill()
    second.communicate()
    first, second = start_ranks(
        toy, 2, "--stall_minutes", 0.13, "--pause", 0.1, "--epoch_size", 999, "--overwrite"
    )
    wait_until(lambda: any(job.step > 10 for job in toy.trial().jobs()))
    second.send_signal(signal.SIGSTOP)
    try:
        assert "rank 1 has been silent" in toy.end(first, status=1)
    finally:
        second.kill()
        second.communicate()


def test_only_ranks_of_the_job_are_admitted_and_only_until_all_have_joined(monkeypatch):
    place = Launch("test", 0, 2, 0, "127.0.0.1", free_port())
    monkeypatch.setattr(network, "HANDSHAKE_SECONDS", 1)

    def listening():
        found = psutil.net_connections()
        return [
            each.laddr for each in found if each.status == "LISTEN" and 0 < each.laddr.port - place.port < 9
        ]

    first = in_background(lambda: network.Network(place, 60))
    wait_until(listening)
    (address,) = listening()
    assert address.ip == "127.0.0.1"
    with socket.create_connection(address, 60) as silent:
        with socket.create_connection(address, 60) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        while silent.recv(256):  # until rank 0 has dropped it
            pass
    with monkeypatch.context() as patch, pytest.raises(JobError, match="has not reached rank 0"):
        patch.setenv("RESUMABLE_TRAINING_JOB_KEY", "another job")
        patch.setattr(network, "JOIN_SECONDS", 0.5)
        network.Network(place._replace(rank=1), 60)
    second = network.Network(place._replace(rank=1), 1)
    gathered = in_background(lambda: first.result().all_gather(b"a"))
    wait_until(first.done)
    second.wait_seconds = 60
    assert second.all_gather(b"b") == gathered.result() == b"ab" and not listening()
    second.wait_seconds = 1
    with pytest.raises(JobError, match="rank 0 has not answered"):
        second.all_gather(b"b")
    for each in (first.result(), second):
        each.close()


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_meet_beyond_loopback_only_with_a_key(monkeypatch, rank):
    class SocketOpened(Exception):
        pass

    def open_socket(*_, **__):
        raise SocketOpened

    # The name service and the sockets are stand-ins, so nothing leaves this process.
    answer = socket.AF_INET, socket.SOCK_STREAM, 0, "", ("192.0.2.1", 0)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [answer])
    monkeypatch.setattr(socket, "create_server", open_socket)
    monkeypatch.setattr(socket, "create_connection", open_socket)
    place = Launch("test", rank, 2, 0, "first")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv(network.KEY_VARIABLE, "")
    with pytest.raises(UserError, match=network.KEY_VARIABLE):
        network.Network(place, 60)
    monkeypatch.setenv(network.KEY_VARIABLE, "a secret")
    with pytest.raises(SocketOpened):
        network.Network(place, 60)


def test_a_rank_that_never_joins_is_named(monkeypatch):
    monkeypatch.setattr(network, "JOIN_SECONDS", 0)
    with pytest.raises(JobError, match="rank 1 has not joined"):
        network.Network(Launch("test", 0, 2, 0, "127.0.0.1", free_port()), 60)
