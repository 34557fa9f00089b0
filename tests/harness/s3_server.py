"""moto's S3 server on loopback, behind a proxy that counts requests and injects faults."""

import http.client
import random
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.harness.support import free_port, wait_until

SECRET = "dummy-secret-key"


@contextmanager
def moto():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def is_up():
        with suppress(OSError):
            return request(port, "GET", "/")

    try:
        wait_until(is_up)
        yield port
    finally:
        server.kill()
        server.wait()


def request(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.getheaders(), response.read()
    finally:
        connection.close()


class Bucket(ThreadingHTTPServer):
    """A new bucket. `fault(method, path)` may answer a status, "hang", "cut", or None for no fault."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.upstream, self.name = upstream, uuid.uuid4().hex
        self.url = f"s3://{self.name}/runs"
        self.fault = lambda method, path: None
        self.expired_key = ""  # OBS no longer knows such a key
        self.requests = []
        self.bodies = []  # the size of each request's
        self.closing = threading.Event()
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy-access-key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        request(upstream, "PUT", f"/{self.name}")
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def fail_a_third(self):
        chance = random.Random(0)
        self.fault = lambda method, path: chance.choice([500, 503]) if chance.random() < 1 / 3 else None

    def once(self, fault, method, text):
        left = [fault]
        self.fault = lambda m, path: left.pop() if left and m == method and text in path else None
        return left

    def paths(self, method):
        return [path.removeprefix(f"/{self.name}/runs/") for m, path in self.requests if m == method]

    def handle_error(self, request, client_address):
        pass  # a killed client

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        self.server.requests.append((self.command, self.path))
        self.server.bodies.append(length)
        fault = self.server.fault(self.command, self.path)
        if fault == "hang":
            self.server.closing.wait()
        if fault == "hang" or len(body) < length:
            self.close_connection = True
            return
        if self.server.expired_key and f"={self.server.expired_key}/" in self.headers["Authorization"]:
            content = b"<Error><Code>InvalidAccessKeyId</Code></Error>"
            status, headers = 403, [("Content-Length", str(len(content)))]
        elif isinstance(fault, int):
            # Real servers echo parts of the request in their errors.
            content = f"<Error><Code>Injected</Code><Message>key {SECRET}</Message></Error>".encode()
            status, headers = fault, [("Content-Length", str(len(content)))]
        else:
            sent = {k: v for k, v in self.headers.items() if k.lower() not in ("expect", "content-length")}
            body = body[: length // 2] if fault == "cut" else body
            status, headers, content = request(self.server.upstream, self.command, self.path, body, sent)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *_):
        pass
