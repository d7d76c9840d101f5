import pytest

from tests.support.server import servers
from tests.support.tiny_llama import SMOL


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """SmolLM2 with no flags."""
    with servers(tmp_path_factory) as start:
        yield start(SMOL)
