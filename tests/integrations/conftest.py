import pytest


@pytest.fixture(autouse=True)
def in_own_folder(pooled_workers, tmp_path, monkeypatch):
    """The libraries write their logs and checkpoints under the working folder."""
    monkeypatch.chdir(tmp_path)
