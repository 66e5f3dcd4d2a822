"""What was fetched once works without the hub, whether it is switched off, closed or silent."""

import shutil
from contextlib import ExitStack

import datasets
import huggingface_hub
import pandas as pd
import pytest
from huggingface_hub import constants

import isotrain
from isotrain.data.sources import open_table
from isotrain.errors import InputError
from isotrain.models.source import fetch
from tests.support import servers
from tests.support.remote_code import RemoteModels, trusted
from tests.support.runs import rewind
from tests.support.tables import rows_of

WAYS = ["offline", "closed", "silent"]
ROWS = [{"text": "w1 w2", "label": "NA"}, {"text": "w3", "label": "01"}]


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """Starts a hub and an empty cache. Returns the function that takes the hub away."""
    folders = {f"owner/{name}": tmp_path / name for name in ("model", "csv", "parquet")}
    folders |= {"owner/toy": tmp_path / "toy", "owner/code": tmp_path / "elsewhere"}
    shutil.copytree(tiny.model("bert"), folders["owner/model"])
    (folders["owner/model"] / "modules.json").write_text("[]")
    for kind in ("csv", "parquet"):
        (tmp_path / kind).mkdir()
        getattr(pd.DataFrame(ROWS), f"to_{kind}")(tmp_path / kind / f"train.{kind}", index=False)

    def point_at(address):
        url = f"http://{address}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)

    def set_offline(offline):
        for settings in (constants, datasets.config):
            monkeypatch.setattr(settings, "HF_HUB_OFFLINE", offline)

    def take_away(way):
        point_at(stack.enter_context(servers.dead_port(silent=way == "silent")))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        set_offline(way == "offline")

    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("isotrain.system.hub._failures", {})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    # These two would make `datasets` call other hosts.
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    with ExitStack() as stack:
        point_at(stack.enter_context(servers.hub(folders)))
        set_offline(False)
        yield take_away


def fetched(revision=None):
    return fetch("owner/model", revision, weights=True, option="--model")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("lost", ["nothing", "modules.json", "the list of files"])
def test_a_cached_model_is_found_by_name_and_by_commit(hub, way, lost):
    online = fetched()
    (online.folder / lost).unlink(missing_ok=True)
    if lost == "the list of files":
        shutil.rmtree(online.folder.parents[1] / "trees")
    hub(way)
    assert fetched() == fetched(servers.COMMIT) == online


@pytest.mark.parametrize("way", WAYS)
def test_what_the_cache_lacks_is_blamed_on_the_connection(hub, way):
    fetch("owner/model", weights=False, option="--model")
    hub(way)
    cause = "HF_HUB_OFFLINE is set" if way == "offline" else "doesn't answer"
    with pytest.raises(InputError, match=f"without all of its weights.*{cause}"):
        fetched()
    with pytest.raises(InputError, match=f"can't be fetched.*{cause}"):
        fetch("owner/other", weights=True, option="--model")


def test_a_missing_file_is_fetched_while_the_hub_answers(hub):
    (missing := fetched().folder / "modules.json").unlink()
    fetched(servers.COMMIT)
    assert missing.exists()


@pytest.mark.parametrize("way", WAYS)
def test_a_run_resumes_and_is_used_without_the_hub(hub, way, train, tiny, tmp_path):
    options = {"model": "owner/model", "lora_rank": 2, "max_steps": 2, "save_steps": 1}
    run = train("classification", **options)
    whole = run.model_bytes
    (fetched().folder / "modules.json").unlink()
    hub(way)
    train("classification", **options, output_dir=rewind(run, 1).folder)
    assert run.model_bytes == whole
    assert isotrain.evaluate(run.checkpoint(2), tiny.data("classification"))["rows"] == 37
    assert isotrain.predict(run.checkpoint(2), text="w1") == isotrain.predict(run, text="w1")
    isotrain.export(run, tmp_path / "exported")
    assert (tmp_path / "exported" / "model.safetensors").read_bytes() == whole


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_dataset_that_was_read_once_needs_no_hub(hub, kind, way):
    assert rows_of(open_table(f"owner/{kind}")) == ROWS
    hub(way)
    assert rows_of(open_table(f"owner/{kind}")) == ROWS


def test_code_in_another_repository_is_pinned_and_exported(hub, train, tmp_path, monkeypatch):
    remote = RemoteModels(tmp_path)
    code = remote.move_code(remote.toy(), "owner/code")
    options = {"model": "owner/toy", "lora_rank": 2, "max_steps": 2, "save_steps": 1}
    with pytest.raises(InputError, match=r"modeling_toy\.py in owner/code.*--trust-remote-code"):
        train("causal-lm", **options)
    assert {path.suffix for path in (tmp_path / "hub").rglob("*")}.isdisjoint(
        {".py", ".safetensors"}
    )

    options["trust_remote_code"] = True
    run = train("causal-lm", **options)
    whole = run.model_bytes
    isotrain.export("owner/toy", tmp_path / "copy", trust_remote_code=True)
    (code / "layers.py").write_text("raise SystemExit")
    monkeypatch.setattr(servers, "COMMIT", "2" * 40)
    train("causal-lm", **options, output_dir=rewind(run, 1).folder)
    assert run.model_bytes == whole
    isotrain.export(run, tmp_path / "exported", trust_remote_code=True)

    hub("offline")
    shutil.rmtree(tmp_path / "hub")
    for folder in (run.model, tmp_path / "copy", tmp_path / "exported"):
        assert type(trusted("AutoModelForCausalLM", folder)).__name__ == "ToyForCausalLM"
        assert trusted("AutoTokenizer", folder)("w0")["input_ids"] == [2]
