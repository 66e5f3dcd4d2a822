"""No credential reaches a file or a message, and nothing else is changed."""

import json
import secrets
import traceback
import zipfile

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import isotrain
from isotrain import credentials
from isotrain.credentials import lacks_credential, public, redact
from isotrain.data.sources import open_table
from isotrain.errors import InputError
from isotrain.runs.storage import Folder
from tests.support import servers
from tests.support.runs import Run, flags, invoke, rewind
from tests.support.tiny import make_rows, write_rows

MASKED = {
    "https://ann:pw@host/a.csv": "https://***@host/a.csv",
    "https://token@host/a.csv": "https://***@host/a.csv",
    "s3://KEY:a/b+c@bucket/a.csv": "s3://***@bucket/a.csv",
    "ftp://ann@example.org:p@s#s@host:21/a": "ftp://***@host:21/a",
    "https://host/a.csv?v=2&access_token=a.b-c": "https://host/a.csv?v=2&access_token=***",
    "https://host/a?sv=1&sig=a%3D&sp=r": "https://host/a?sv=1&sig=***&sp=r",
    "https://h/a?X-Amz-Credential=a&X-Amz-Signature=b": "https://h/a?X-Amz-Credential=***&X-Amz-Signature=***",
    "zip://a.csv::https://ann:pw@host/a.zip?apiKey=k": "zip://a.csv::https://***@host/a.zip?apiKey=***",
}
HARMLESS = [
    "https://host:8080/a@b/c.csv?format=csv&author=ann&design=1&tokenizer=x",
    "hf://datasets/owner/name@main/a.csv",
    "github://owner:repository@main/a.csv",
    "abfs://container@account.example/a.csv",
    "sftp://ann@host/a.csv",
    "zip://a.csv::s3://bucket/a@1.zip",
    "data/ann:pw@home.csv",
]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(credentials, "_given", set())
    monkeypatch.setattr(credentials, "_withheld", {})


@pytest.fixture
def secret(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    return "s" + secrets.token_hex(8)


def holders(folder, secret):
    return [p for p in folder.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def said(*words, status=0):
    result = invoke(*words)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize(("url", "masked"), MASKED.items())
def test_a_credential_is_masked_and_the_rest_of_its_url_is_kept(url, masked):
    assert public(url) == public(masked) == masked
    assert lacks_credential(masked)
    assert not lacks_credential(url)
    for sentence in ("{}, line 3: ask a@b.", "Can't open {}: 403, url='{}'", "It is at {}."):
        assert redact(sentence.replace("{}", url)) == sentence.replace("{}", masked)


@pytest.mark.parametrize("text", HARMLESS)
def test_harmless_text_is_unchanged(text):
    assert public(text) == redact(text) == text


def test_a_token_from_the_environment_is_masked(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "an-unusual-token\n")
    assert str(InputError(f"Bad header an-unusual-token, hf_{'a' * 34}")) == "Bad header ***, ***"


@pytest.mark.parametrize(
    "form",
    [
        "http://ann:{secret}@{host}/rows.jsonl",
        "http://{host}/rows.jsonl?v=1&X-Amz-Signature={secret}",
        "zip://rows.jsonl::http://{host}/rows.zip?token={secret}",
    ],
)
def test_data_behind_a_credential_trains_and_resumes_with_a_fresh_one(
    train, tmp_path, secret, form
):
    text = "https://ann:not-a-secret@example.org/?token=kept"
    rows = [*make_rows("classification", 9), {"text": text, "label": None}]
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.write(write_rows(tmp_path / "rows.jsonl", rows), "rows.jsonl")
    accepted = {f"{secret}1"}
    with servers.guarded_files(tmp_path, accepted) as host:
        old, fresh = (form.format(secret=f"{secret}{n}", host=host) for n in (1, 2))
        options = train.options(
            "classification", max_steps=2, save_steps=1, report_to="tensorboard"
        )

        def command(url, *more, status=0):
            given = flags(options | {"train_data": url, "eval_data": url})
            return said("train", *given, *more, status=status)

        output = command(old, "--dry-run") + command(old)
        run = Run(options["output_dir"])
        whole = run.model_bytes
        rewind(run, 1)
        accepted ^= {f"{secret}1", f"{secret}2"}
        output += command(old, status=2) + command(fresh)
        assert run.model_bytes == whole
        assert "lacks its credential" in command(run.record["recipe"]["train_data"], status=2)
        output += said("evaluate", run.folder, "--data", fresh, "--json")
        output += said("predict", run.folder, "--data", fresh, "--output", tmp_path / "out.csv")
    assert f"{public(old)}, line 10" in output
    assert text in (tmp_path / "out.csv").read_text()
    assert secret not in output
    assert not holders(tmp_path, secret)


class Guarded(LocalFileSystem):
    """Local files as guarded://USER:PASSWORD@host/PATH. Like a real client, it quotes URLs."""

    protocol, cachable = "guarded", False

    def __init__(self, password=None, **_):
        super().__init__()
        self._password = password

    def info(self, path, **options):
        if not (self._password or "").endswith("-valid"):
            raise PermissionError(f"guarded://ann:{self._password}@host refused {self._password}")
        return super().info(path, **options)

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(str(path))["path"]

    @staticmethod
    def _get_kwargs_from_urls(path):
        found = fsspec.utils.infer_storage_options(path)
        return {"password": found["password"]} if "password" in found else {}


@pytest.fixture
def guarded(monkeypatch, secret):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    return lambda path, ending="-valid": f"guarded://ann:{secret}{ending}@host{path}"


def test_a_model_and_a_run_behind_a_password(train, tiny, tmp_path, secret, guarded, monkeypatch):
    model, run = guarded(tiny.model("bert")), guarded(tmp_path / "run")
    options = train.options("classification", max_steps=2, lora_rank=2)
    options |= {"model": model, "tokenizer": model, "output_dir": run}
    output = said("train", *flags(options))
    assert isotrain.train(**options).model_dir == f"{run}/model"  # A program can open it.
    output += said("report", run) + said("compare", run, run, "--json")
    output += said("predict", run, "--text", "w1", "--output", guarded(tmp_path / "out.csv"))

    checkpoint = f"{run}/checkpoints/step-2"
    isotrain.export(checkpoint, output=tmp_path / "by-its-trainer")
    credentials._withheld.clear()  # The rest is as in a later process.
    output += said("export", run, "--output", tmp_path / "finished")
    output += said("export", run, "--adapter-only", "--output", tmp_path / "adapter")
    exported = contents(tmp_path / "by-its-trainer")
    assert contents(tmp_path / "finished") == exported
    assert contents(tmp_path / "adapter") == contents(tmp_path / "by-its-trainer" / "adapter")

    export = ("export", checkpoint, "--output", guarded(tmp_path / "exported"))
    output += (refusal := said(*export, status=2))
    assert "FSSPEC_GUARDED_PASSWORD" in refusal
    monkeypatch.setitem(fsspec.config.conf, "guarded", {"password": f"{secret}-valid"})
    output += said(*export)
    assert contents(tmp_path / "exported") == exported
    assert secret not in output
    assert not holders(tmp_path, secret)


def test_a_credential_that_an_earlier_release_stored_opens_the_base(
    train, tmp_path, secret, guarded
):
    options = train.options("classification", max_steps=1, lora_rank=2)
    isotrain.train(**options)
    run = Run(options["output_dir"])
    recipe = run.record["recipe"] | {"model": guarded(options["model"])}
    Folder.at(run.folder).write_json("run.json", run.record | {"recipe": recipe})
    exported = tmp_path / "exported"
    output = said("export", run.folder / "checkpoints" / "step-1", "--output", exported)
    assert (exported / "model.safetensors").read_bytes() == run.model_bytes
    assert secret not in output
    assert not holders(exported, secret)


def test_a_query_does_not_hide_the_extension_of_a_file(tmp_path, secret):
    (file := tmp_path / "rows.csv").write_text("text\nfirst row\nsecond row\n")
    with servers.guarded_files(tmp_path, {secret}) as host:
        table, local = open_table(f"http://{host}/rows.csv?token={secret}"), open_table(file)
        assert next(table.batches(9)).columns == {"text": ["first row", "second row"]}
        assert table.fingerprint() == local.fingerprint()


@pytest.mark.parametrize(
    "option", ["train_data", "eval_data", "model", "tokenizer", "chat_template", "output_dir"]
)
def test_a_location_that_fails_tells_no_credential(
    train, tmp_path, secret, guarded, monkeypatch, option
):
    monkeypatch.setattr("isotrain.runs.retrying.PATIENCE_SECONDS", 0)
    with servers.dead_port(silent=False) as host:
        for url in (
            guarded("/absent", "-expired"),
            f"http://ann:{secret}@{host}/a.csv?token={secret * 20}",
            f"ftp://localhost:{secret}/{secret}@{host}/a.csv",
            f"unknown://ann:{secret * 20}@{host}/a.csv",
        ):
            with pytest.raises(isotrain.IsotrainError) as caught:
                train("sft", **{option: url})
            assert secret not in "".join(traceback.format_exception(caught.value))
    assert not holders(tmp_path, secret)


@pytest.mark.parametrize(
    "text",
    [
        '{"env_vars": {"A": "SECRET"',
        '{"env_vars": {"A": ["SECRET"]}}',
        '{"env_vars": "A=SECRET"}',
        "env_vars:\n  A: SECRET: x",
        "env_vars:\n  A: *SECRET",
        "env_vars:\n  A: !SECRET",
        "A=SECRET",
    ],
)
def test_a_faulty_runtime_environment_is_not_quoted(train, tmp_path, secret, text):
    (file := tmp_path / "env.yaml").write_text(text := text.replace("SECRET", secret))
    (config := tmp_path / "run.yaml").write_text("runtime_env:\n  " + text.replace("\n", "\n  "))
    words = ["train", *flags(train.options("classification", launcher="ray"))]
    for more in (["--runtime-env", text], ["--runtime-env", file], [config]):
        output = said(*words, *more, status=2)
        assert "--runtime-env" in output or "not valid YAML: line" in output
        assert secret not in output


@pytest.mark.parametrize("command", ["train", "report"])
def test_a_credential_that_an_earlier_release_stored_is_removed(train, tmp_path, secret, command):
    options = train.options("classification", max_steps=1, lora_rank=2)
    isotrain.train(**options)
    run, url = Run(options["output_dir"]), f"https://ann:{secret}@host/a?v=1&token={secret}"
    recipe = run.record["recipe"] | {"train_data": url, "model": url}
    Folder.at(run.folder).write_json("run.json", run.record | {"recipe": recipe})
    (run.folder / "report.html").write_text(f"<td>{url.replace('&', '&amp;')}</td>")
    (run.folder / "logs" / "worker-0.log").write_text(f"Can't read {url}")
    (run.folder / "adapter" / "adapter_config.json").write_text(json.dumps({"base": url}))
    said(command, *(flags(options) if command == "train" else [run.folder]))
    assert not holders(run.folder, secret)
    assert run.record["recipe"]["train_data"] == "https://***@host/a?v=1&token=***"


@pytest.mark.parametrize(
    "layout", [{"workers": 2}, pytest.param({"launcher": "ray"}, marks=pytest.mark.full)], ids=str
)
def test_a_worker_gets_its_credential_and_its_traceback_hides_it(
    tmp_path, secret, pooled_workers, monkeypatch, layout
):
    def fail():
        import os

        raise ValueError(
            f"{os.environ['SERVICE_TOKEN']} is {len(os.environ['SERVICE_TOKEN'])} long"
        )

    if "launcher" in layout:
        layout = layout | {"runtime_env": {"env_vars": {"SERVICE_TOKEN": secret}}}
    else:
        monkeypatch.setenv("SERVICE_TOKEN", secret)
    with pytest.raises(isotrain.RunError, match=r"\*\*\* is 17 long"):
        isotrain.launch(fail, output_dir=tmp_path / "run", **layout)
    assert holders(tmp_path / "run" / "logs", "is 17 long")
    assert not holders(tmp_path / "run", secret)
