import os
import re

import pytest

from tests import s3_server
from tests.support import DOUBLES, Machine

# Whatever cloud or platform the tests are started on, they must not find it.
for name in list(os.environ):
    if re.match(r"AWS_|S3_|MA_|RANK_|LOCAL_|DATA_DOWNLOAD", name):
        del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = "1"  # two tests run at once
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull


@pytest.fixture
def toy(tmp_path):
    return Machine(tmp_path)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The outcome of the toy's default run: 40 samples, batch 4, three epochs."""
    machine = Machine(tmp_path_factory.mktemp("unbroken"))
    machine.run()
    return machine.outcome()


@pytest.fixture(scope="session")
def moto_port():
    with s3_server.moto() as port:
        yield port


@pytest.fixture
def bucket(moto_port, monkeypatch):
    bucket = s3_server.Bucket(moto_port)
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    yield bucket
    bucket.close()


@pytest.fixture
def moxing(tmp_path, monkeypatch):
    """The folder that holds the double's buckets."""
    root = tmp_path / "obs"
    (root / "bucket").mkdir(parents=True)
    monkeypatch.setenv("MOXING_ROOT", str(root))
    monkeypatch.setenv("MOXING_FAULTS", str(tmp_path / "faults.json"))
    monkeypatch.syspath_prepend(DOUBLES)
    return root


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RESUMABLE_TRAINING_CACHE", str(tmp_path / "cache"))
