from pathlib import Path

import pytest

from isotrain.checks.audit import run
from tests.checks.audit.forking import ForkServer

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture(scope="package")
def fork_server(private_environment):
    server = ForkServer()
    yield server
    server.close()


@pytest.fixture
def audit(fork_server, tmp_path, monkeypatch):
    """`audit("same_rows.py", "--corrected")`, from an empty current folder."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def audit(script, *arguments, **options):
        options = {
            "timeout_seconds": 240,
            "start": fork_server.start,
            "on_progress": print,
        } | options
        return run.audit(SCRIPTS / script, list(map(str, arguments)), **options)

    return audit


@pytest.fixture
def written(tmp_path):
    """A script of a test's own, which can use what is in scripts/parts.py."""

    def write(text):
        script = tmp_path / "project" / "train.py"
        script.write_text(f"import sys\nsys.path.append({str(SCRIPTS)!r})\n{text}")
        return script

    return write
