"""A SeaweedFS S3 server on loopback. Install it with: micromamba install -c conda-forge seaweedfs rclone"""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common.storage import s3

KEYS = {"accessKey": "dummy-access-key", "secretKey": "dummy-secret-key"}
OPTIONS = (
    "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.port=21933 -volume.port=21080 "
    "-filer.port=21888 -s3 -s3.port=21333 -s3.port.iceberg=0 -master.volumeSizeLimitMB=1024 -volume.max=30"
)


@contextmanager
def seaweed(folder: Path) -> Iterator[str]:
    """Start the server, point this process's environment at it, and yield a bucket's URL."""
    identity = {"name": "benchmark", "credentials": [KEYS], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    os.environ.update(AWS_ACCESS_KEY_ID=KEYS["accessKey"], AWS_SECRET_ACCESS_KEY=KEYS["secretKey"])
    os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:21333", AWS_EC2_METADATA_DISABLED="true")
    os.environ.pop("AWS_ENDPOINT_URL_S3", None)
    command = ["weed", "server", f"-dir={folder}", f"-s3.config={folder / 's3.json'}", *OPTIONS.split()]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        client = s3.connect("s3", 10)
        for _ in range(120):
            time.sleep(0.5)
            with suppress(Exception):
                client.create_bucket(Bucket="benchmark")
            with suppress(Exception):
                client.put_object(Bucket="benchmark", Key="ready", Body=b"1")
                break
        yield "s3://benchmark"
    finally:
        server.kill()
        server.wait()
