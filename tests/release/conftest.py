import shutil

import pytest

from tests.release import frozen


@pytest.fixture(scope="session")
def scripts(tmp_path_factory):
    """The latest release's scripts, with no `common` or `config` beside them, so that they get today's."""
    return frozen.unpack_scripts(frozen.EARLIER, tmp_path_factory.mktemp("release"))


@pytest.fixture
def folder(tmp_path):
    """It is deleted at once, since a stored ResNet unpacks to hundreds of megabytes."""
    yield tmp_path / "machine"
    shutil.rmtree(tmp_path)
