"""Carry the ranks' control messages over plain TCP. Gradients are left to the framework.

Every rank connects to rank 0, which stops listening once all have joined. Messages are bytes, never pickles.
"""

from __future__ import annotations

import ipaddress
import json
import math
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from common import files
from common.errors import JobError, UserError, error_with_status
from common.run.machine.launch import LOOPBACK, Launch
from common.storage.threads import in_background

JOIN_SECONDS = 600
HANDSHAKE_SECONDS = 5
PORT_OFFSETS = range(1, 9)  # rank 0 takes the first free port above the framework's
REPORT_EVERY_SECONDS = 2
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 60_000}
MAX_MESSAGE_BYTES = 1024 * files.MB
KEY_VARIABLE = "RESUMABLE_TRAINING_JOB_KEY"
# The ranks of one job share these, and two jobs differ in at least one if they meet at the same port.
JOB_VARIABLES = (KEY_VARIABLE, "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "MA_VJ_NAME", "SLURM_JOB_ID")

# The first byte of a message.
DATA, REPORT, GOODBYE, FAILURE, QUESTION, ANSWER = b"D", b"R", b"G", b"F", b"Q", b"A"
WAITING = "waiting for the other ranks"


class Peer:
    """multiprocessing's framing on a socket of our own, since its Listener and Client have no time limits."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self.rank, self.socket = 0, connection
        self.messages = Connection(connection.dup().detach())
        self.inbox: queue.SimpleQueue[bytes | JobError] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[bytes | JobError] = queue.SimpleQueue()
        self.activity, self.heard_at = "starting", time.monotonic()
        self._sending = threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel notices a machine that has vanished, even while Python is busy compiling.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            with suppress(AttributeError, OSError):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, kind: bytes, content: bytes = b"") -> None:
        with self._sending, suppress(OSError):  # the thread that reads from it reports a lost peer
            self.messages.send_bytes(kind + content)

    def passes(self, handshake: Callable[[Peer], None]) -> bool:
        """Whether the other side proves in time that it belongs to this job. If not, it is dropped."""
        shaking = in_background(lambda: handshake(self))
        if wait([shaking], HANDSHAKE_SECONDS).done and not shaking.exception():
            return True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # this ends a read that still waits
        wait([shaking])
        self.close()
        return False

    def close(self) -> None:
        with self._sending:
            self.messages.close()
            self.socket.close()


class Network:
    """Rank 0 has a peer for each other rank. Those have only rank 0."""

    def __init__(self, launch: Launch, wait_seconds: float) -> None:
        self.rank, self.size, self.wait_seconds = launch.rank, launch.size, wait_seconds
        self.failure: JobError | None = None  # the first rank that died or failed
        self.answer: Callable[[Any], Any] = lambda question: None  # it runs in a thread of its own
        self._is_waiting = False
        self._is_closed = threading.Event()
        key = json.dumps([launch.size, launch.port, *map(os.environ.get, JOB_VARIABLES)]).encode()
        self.peers = _accept_all(launch, key) if launch.rank == 0 else [_connect(launch, key)]
        for peer in self.peers:
            threading.Thread(target=self._listen, args=(peer,), name=f"rank {peer.rank}", daemon=True).start()
        in_background(self._report)

    def all_gather(self, content: bytes) -> bytes:
        """Every rank's bytes, joined in the order of the ranks."""
        if self.rank:
            self.peers[0].send(DATA, content)
            return self._receive(self.peers[0], self.peers[0].inbox)
        joined = b"".join([content, *(self._receive(peer, peer.inbox) for peer in self.peers)])
        for peer in self.peers:
            peer.send(DATA, joined)
        return joined

    def ask(self, question: Any) -> list[Any]:
        """On rank 0, from one thread beside training: every rank's `answer` to a JSON value."""
        for peer in self.peers:
            peer.send(QUESTION, json.dumps(question).encode())
        own = self.answer(question)
        return [own, *(json.loads(self._receive(peer, peer.answers)) for peer in self.peers)]

    def describe_others(self) -> str:
        """Where each rank was last, for a job that is stuck."""
        parts = []
        for peer in self.peers:
            silence = time.monotonic() - peer.heard_at
            is_silent = silence > 3 * REPORT_EVERY_SECONDS
            activity = f"has been silent for {silence:.0f} s" if is_silent else f"is {peer.activity}"
            parts.append(f"rank {peer.rank} {activity}")
        return "; ".join([f"this is rank {self.rank}, which is {self._activity()}", *parts])

    def close(self, reason: str = "", status: int = 1) -> None:
        """Leave. With a `reason`, the other ranks fail and name this one."""
        if self._is_closed.is_set():
            return
        self._is_closed.set()
        if reason and not self.failure:
            self._tell_failure(f"rank {self.rank} failed: {reason}", status)
        for peer in self.peers:
            peer.send(GOODBYE)
            with suppress(OSError):
                peer.socket.shutdown(socket.SHUT_WR)

    def _receive(self, peer: Peer, inbox: queue.SimpleQueue[bytes | JobError]) -> bytes:
        self._is_waiting |= inbox is peer.inbox
        try:
            for _ in range(math.ceil(self.wait_seconds)):  # counted, so a frozen process does not time out
                with suppress(queue.Empty):
                    message = inbox.get(timeout=1)
                    if isinstance(message, bytes):
                        return message
                    inbox.put(message)
                    raise message
                if self.failure:
                    raise self.failure
        finally:
            self._is_waiting &= inbox is not peer.inbox
        raise JobError(
            f"rank {peer.rank} has not answered for {self.wait_seconds / 60:g} minutes "
            f"({self.describe_others()}). If it is only slow, raise --prepare_minutes."
        )

    def _listen(self, peer: Peer) -> None:
        ending = JobError(f"rank {peer.rank} has ended before this one: give every rank the same loop.")
        try:
            while True:
                message = peer.messages.recv_bytes(MAX_MESSAGE_BYTES)
                kind, content = message[:1], message[1:]
                peer.heard_at = time.monotonic()
                if kind == DATA:
                    peer.inbox.put(content)
                elif kind == QUESTION:
                    in_background(partial(self._reply, peer, json.loads(content)))
                elif kind == ANSWER:
                    peer.answers.put(content)
                elif kind == REPORT:
                    peer.activity = content.decode(errors="replace")
                elif kind == FAILURE:
                    ending = self._fail(*json.loads(content))
                else:
                    break
        except (OSError, EOFError, ValueError):
            ending = self._fail(f"lost contact with rank {peer.rank}: it has died, or its machine has.", 1)
        peer.inbox.put(ending)
        peer.answers.put(ending)
        self._is_closed.wait()
        peer.close()

    def _reply(self, peer: Peer, question: Any) -> None:
        peer.send(ANSWER, json.dumps(self.answer(question)).encode())

    def _fail(self, text: str, status: int) -> JobError:
        if not self.failure:
            self.failure = error_with_status(text, status)
            if self.rank == 0:
                self._tell_failure(text, status)
        return self.failure

    def _tell_failure(self, text: str, status: int) -> None:
        for peer in self.peers:
            peer.send(FAILURE, json.dumps([text, status]).encode())

    def _report(self) -> None:
        while not self._is_closed.wait(REPORT_EVERY_SECONDS):
            for peer in self.peers:
                peer.send(REPORT, self._activity().encode(errors="replace"))

    def _activity(self) -> str:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if self._is_waiting or not frame:
            return WAITING
        return f"in {frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"


def _ports(launch: Launch) -> Iterator[int]:
    return ((launch.port + offset - 1024) % 64512 + 1024 for offset in PORT_OFFSETS)


def _check_is_private(host: str) -> None:
    """Whoever joins is sent the checkpoint, so an address that others can reach needs a secret."""
    addresses = [address[0] for *_, address in socket.getaddrinfo(host, None)]
    is_loopback = all(ipaddress.ip_address(address).is_loopback for address in addresses)
    if not is_loopback and not os.environ.get(KEY_VARIABLE):
        raise UserError(
            f"the ranks would meet at {host}, where other machines could join them: set the environment "
            f"variable {KEY_VARIABLE} to the same long, secret text on every machine. "
            f"If all ranks are on one machine, you can give the launcher the address {LOOPBACK} instead."
        )


def _listen_on(launch: Launch) -> socket.socket:
    """Only at the address that the other ranks were given, which is loopback if all are on this machine."""
    for port in _ports(launch):
        try:
            _check_is_private(launch.host)
            family, _, _, _, address = socket.getaddrinfo(launch.host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address[:2], family=family, backlog=launch.size)
        except OSError as error:
            reason = error.strerror
    raise JobError(
        f"rank 0 cannot listen at {launch.host}, above port {launch.port} ({reason}): "
        "set MASTER_ADDR to an address of rank 0's machine, or choose another MASTER_PORT."
    )


def _accept_all(launch: Launch, key: bytes) -> list[Peer]:
    peers: dict[int, Peer] = {}

    def admit(peer: Peer) -> None:
        deliver_challenge(peer.messages, key)
        peer.rank = int(peer.messages.recv_bytes(16))
        if peer.rank not in missing:
            raise ValueError("that rank has joined already")
        answer_challenge(peer.messages, key)

    deadline = time.monotonic() + JOIN_SECONDS
    with _listen_on(launch) as server:
        server.settimeout(1)
        while missing := sorted(set(range(1, launch.size)) - peers.keys()):
            if time.monotonic() > deadline:
                raise JobError(
                    f"rank {missing[0]} has not joined within {JOIN_SECONDS / 60:g} minutes: check its log, "
                    f"and that it can reach {launch.host} on port {server.getsockname()[1]}."
                )
            with suppress(OSError):
                if (peer := Peer(server.accept()[0])).passes(admit):
                    peers[peer.rank] = peer
    return [peers[rank] for rank in sorted(peers)]


def _connect(launch: Launch, key: bytes) -> Peer:
    def introduce(peer: Peer) -> None:
        answer_challenge(peer.messages, key)  # it reads first, so another program is sent nothing
        peer.messages.send_bytes(str(launch.rank).encode())
        deliver_challenge(peer.messages, key)

    deadline = time.monotonic() + JOIN_SECONDS
    while time.monotonic() < deadline:
        for port in _ports(launch):
            with suppress(OSError):
                _check_is_private(launch.host)
                peer = Peer(socket.create_connection((launch.host, port), HANDSHAKE_SECONDS))
                if peer.passes(introduce):
                    return peer
        time.sleep(0.2)
    raise JobError(
        f"rank {launch.rank} has not reached rank 0 at {launch.host} within {JOIN_SECONDS / 60:g} minutes: "
        "check rank 0's log, and that every rank has the same MASTER_ADDR and MASTER_PORT."
    )
