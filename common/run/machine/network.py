"""Carry the ranks' control messages over plain TCP. Gradients are left to the framework.

Every rank connects to rank 0, which stops listening once all have joined. Messages are bytes, never pickles.
"""

from __future__ import annotations

import hmac
import json
import math
import os
import queue
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from common import files
from common.errors import JobError, UserError
from common.run.machine.launch import Launch
from common.storage.threads import in_background

JOIN_SECONDS = 600
HANDSHAKE_SECONDS = 5
PORT_OFFSETS = range(1, 9)  # rank 0 takes the first free port above the framework's
REPORT_EVERY_SECONDS = 2
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 60_000}
MAX_MESSAGE_BYTES = 1024 * files.MB
# The ranks of one job share these, and two jobs differ in at least one if they meet at the same port.
JOB_VARIABLES = ("RESUMABLE_TRAINING_JOB_KEY", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "MA_VJ_NAME")

GREETING = b"resumable-ranks1"
NONCE_BYTES, PROOF_BYTES = 16, 32
HEADER = struct.Struct("!BQ")
DATA, REPORT, GOODBYE, FAILURE = range(4)
WAITING = "waiting for the other ranks"


class Peer:
    def __init__(self, rank: int, connection: socket.socket) -> None:
        self.rank, self.connection = rank, connection
        self.inbox: queue.SimpleQueue[bytes | JobError] = queue.SimpleQueue()
        self.activity, self.heard_at = "starting", time.monotonic()
        self._sending = threading.Lock()
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel notices a machine that has vanished, even while Python is busy compiling.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            with suppress(AttributeError, OSError):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, kind: int, content: bytes = b"") -> None:
        with self._sending, suppress(OSError):  # the thread that reads from it reports a lost peer
            self.connection.sendall(HEADER.pack(kind, len(content)) + content)


class Network:
    """Rank 0 has a peer for each other rank. Those have only rank 0."""

    def __init__(self, launch: Launch, wait_seconds: float) -> None:
        self.rank, self.size, self.wait_seconds = launch.rank, launch.size, wait_seconds
        self.failure: JobError | None = None  # the first rank that died or failed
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
            return self._receive(self.peers[0])
        joined = b"".join([content, *map(self._receive, self.peers)])
        for peer in self.peers:
            peer.send(DATA, joined)
        return joined

    def broadcast(self, content: bytes, source: int) -> bytes:
        if self.rank == source != 0:
            self.peers[0].send(DATA, content)
        elif self.rank != source:
            content = self._receive(self.peers[0 if self.rank else source - 1])
        for peer in self.peers if self.rank == 0 else ():
            if peer.rank != source:
                peer.send(DATA, content)
        return content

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
                peer.connection.shutdown(socket.SHUT_WR)

    def _receive(self, peer: Peer) -> bytes:
        self._is_waiting = True
        try:
            for _ in range(
                math.ceil(self.wait_seconds)
            ):  # counted, so that a frozen process does not time out
                with suppress(queue.Empty):
                    message = peer.inbox.get(timeout=1)
                    if isinstance(message, bytes):
                        return message
                    peer.inbox.put(message)
                    raise message
                if self.failure:
                    raise self.failure
        finally:
            self._is_waiting = False
        raise JobError(
            f"rank {peer.rank} has not answered for {self.wait_seconds / 60:g} minutes "
            f"({self.describe_others()}). If it is only slow, raise --prepare_minutes."
        )

    def _listen(self, peer: Peer) -> None:
        ending = JobError(f"rank {peer.rank} has ended before this one: give every rank the same loop.")
        try:
            while True:
                kind, size = HEADER.unpack(_read(peer.connection, HEADER.size))
                content = _read(peer.connection, size)
                peer.heard_at = time.monotonic()
                if kind == DATA:
                    peer.inbox.put(content)
                elif kind == REPORT:
                    peer.activity = content.decode(errors="replace")
                elif kind == FAILURE:
                    ending = self._fail(*json.loads(content))
                else:
                    break
        except (OSError, ValueError):
            ending = self._fail(f"lost contact with rank {peer.rank}: it has died, or its machine has.", 1)
        peer.inbox.put(ending)
        if self._is_closed.wait():
            peer.connection.close()

    def _fail(self, text: str, status: int) -> JobError:
        if not self.failure:
            self.failure = (UserError if status == UserError.status else JobError)(text)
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


def _read(connection: socket.socket, size: int) -> bytes:
    if size > MAX_MESSAGE_BYTES:
        raise ValueError("the message is too long")
    content = bytearray()
    while len(content) < size:
        if not (part := connection.recv(min(size - len(content), files.MB))):
            raise ConnectionError("the connection has ended")
        content += part
    return bytes(content)


def _proof(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _ports(launch: Launch) -> Iterator[int]:
    return ((launch.port + offset - 1024) % 64512 + 1024 for offset in PORT_OFFSETS)


def _listen_on(launch: Launch) -> socket.socket:
    """Only at the address that the other ranks were given, which is loopback if all are on this machine."""
    for port in _ports(launch):
        try:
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
                connection = server.accept()[0]
                if (rank := _admit(connection, key, missing)) is None:
                    connection.close()
                else:
                    peers[rank] = Peer(rank, connection)
    return [peers[rank] for rank in sorted(peers)]


def _admit(connection: socket.socket, key: bytes, missing: list[int]) -> int | None:
    """The caller's rank, if it proves that it belongs to this job."""
    nonce = secrets.token_bytes(NONCE_BYTES)
    with suppress(OSError):
        connection.settimeout(HANDSHAKE_SECONDS)
        connection.sendall(GREETING + nonce)
        claimed, their_nonce = _read(connection, 4), _read(connection, NONCE_BYTES)
        rank = int.from_bytes(claimed, "big")
        if (
            hmac.compare_digest(_read(connection, PROOF_BYTES), _proof(key, nonce, claimed))
            and rank in missing
        ):
            connection.sendall(_proof(key, their_nonce))
            return rank
    return None


def _connect(launch: Launch, key: bytes) -> Peer:
    deadline = time.monotonic() + JOIN_SECONDS
    claimed = launch.rank.to_bytes(4, "big")
    while time.monotonic() < deadline:
        for port in _ports(launch):
            with (
                suppress(OSError),
                socket.create_connection((launch.host, port), HANDSHAKE_SECONDS) as connection,
            ):
                if _read(connection, len(GREETING)) != GREETING:  # another program, which is sent nothing
                    continue
                nonce, their_nonce = secrets.token_bytes(NONCE_BYTES), _read(connection, NONCE_BYTES)
                connection.sendall(claimed + nonce + _proof(key, their_nonce, claimed))
                if hmac.compare_digest(_read(connection, PROOF_BYTES), _proof(key, nonce)):
                    return Peer(0, connection.dup())
        time.sleep(0.2)
    raise JobError(
        f"rank {launch.rank} has not reached rank 0 at {launch.host} within {JOIN_SECONDS / 60:g} minutes: "
        "check rank 0's log, and that every rank has the same MASTER_ADDR and MASTER_PORT."
    )
