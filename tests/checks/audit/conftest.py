import os
from pathlib import Path

import pytest

from isotrain.checks.audit import passes, run
from tests.support.forking import ForkServer, forked_from

SCRIPTS = Path(__file__).parent / "scripts"
IMPORTS = """
import isotrain.checks.audit.hooks.process
import torch._dynamo, torch.distributed.tensor
import accelerate, lightning
from transformers import BertForSequenceClassification, LlamaForCausalLM, Trainer
"""


@pytest.fixture(scope="session")
def fork_server(private_environment):
    """Not the pool's server, because torch reads some of the audit's variables on import."""
    server = ForkServer(IMPORTS, os.environ | passes.ENVIRONMENT)
    yield server
    server.close()


@pytest.fixture
def audit(fork_server, tmp_path, monkeypatch):
    """`audit("same_rows.py", "--corrected")`, from an empty current folder."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def start(*arguments):
        with forked_from(fork_server):
            return passes.fresh_process(*arguments)

    def audit(script, *arguments, **options):
        options = {
            "timeout_seconds": 240,
            "start": start,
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
