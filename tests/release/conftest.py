import pytest

from tests.release.frozen import unpack_scripts


@pytest.fixture(scope="session")
def scripts(tmp_path_factory):
    """The release's scripts, with no `common` or `config` beside them, so that they get today's."""
    return unpack_scripts(tmp_path_factory.mktemp("release"))
