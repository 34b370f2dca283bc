import pytest
from starlette.testclient import TestClient

from helpers.special_characters import create_special_character_workspace
from purgeline.explorer.app import create_explorer_app


@pytest.fixture
def lab(tmp_path_factory):
    return create_special_character_workspace(tmp_path_factory.getbasetemp())


@pytest.fixture
def client(lab):
    return TestClient(create_explorer_app(lab.root), "http://127.0.0.1")
