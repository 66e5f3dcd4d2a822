import pytest

from tests.support.gated import Gate
from tests.support.runs import Trainer

STEPS = 30


@pytest.fixture(scope="session")
def settings():
    return {"exact": True, "max_steps": STEPS, "save_steps": 3, "optimizer": "adamw"}


@pytest.fixture(scope="session")
def alone(tiny, tmp_path_factory, settings):
    """The unbroken run on one worker, whose bytes every other run must end with."""
    return Trainer(tiny, tmp_path_factory.mktemp("alone"))("classification", 0.1, **settings)


@pytest.fixture
def options(tiny, tmp_path, settings):
    return Trainer(tiny, tmp_path).options("classification", 0.1, **settings)


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)
