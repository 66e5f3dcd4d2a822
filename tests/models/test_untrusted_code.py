"""Without --trust-remote-code, no code from a model's or a run's folder is imported."""

import json
import shutil
from functools import partial

import pytest

import isotrain
from isotrain.errors import InputError
from isotrain.models.source import Source, load_config
from tests.support.remote_code import RemoteModels, edit
from tests.support.runs import invoke, rewind

TRUST = {"trust_remote_code": True}


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("transformers asked"))
    return RemoteModels(tmp_path)


def assert_all_refused(remote, attempts):
    remote.forget()
    for attempt in attempts:
        with pytest.raises(InputError, match="add --trust-remote-code"):
            attempt()
        assert not remote.was_imported, attempt


def test_every_command_refuses_a_model_that_needs_its_code(remote, train, tmp_path):
    model = remote.toy()
    options = train.options("causal-lm", model=model)
    data = options["train_data"]
    with pytest.raises(InputError, match=r"config\.json names configuration_toy\.py, modeling_toy"):
        isotrain.train(**options)
    assert_all_refused(
        remote,
        [
            *(partial(f, **options) for f in (isotrain.train, isotrain.dry_run, isotrain.plan)),
            partial(isotrain.train, **options, from_scratch=True),
            partial(isotrain.prepare, model=model, train_data=data, output=tmp_path / "c"),
            partial(isotrain.evaluate, model, data),
            partial(isotrain.predict, model, text="w1"),
            partial(isotrain.export, model, tmp_path / "exported"),
        ],
    )


def test_a_tokenizer_that_needs_its_code_is_refused(remote, train, tmp_path):
    remote.add_tokenizer(tmp_path / "words")
    options = train.options("causal-lm", tokenizer=tmp_path / "words", from_scratch=True)
    prepare = {"tokenizer": tmp_path / "words", "train_data": options["train_data"]}
    assert_all_refused(
        remote,
        [
            partial(isotrain.train, **options),
            partial(isotrain.plan, **options),
            partial(isotrain.prepare, **prepare, output=tmp_path / "corpus", workers=1),
        ],
    )
    isotrain.train(**options, max_steps=1, **TRUST)
    assert_all_refused(remote, [partial(isotrain.predict, options["output_dir"], text="w1")])


@pytest.mark.parametrize("kind", ["toy", "lookalike"])
def test_nothing_in_a_run_permits_its_code(kind, remote, train, tmp_path):
    """The lookalike would load as a Llama, and give other answers than were trained."""
    options = {"model": getattr(remote, kind)(), "lora_rank": 2, "max_steps": 2, "save_steps": 1}
    run = train("causal-lm", **options, **TRUST)
    assert remote.was_imported
    assert "trust" not in (run.folder / "run.json").read_text().replace(str(tmp_path), "")
    for folder in ("model", "adapter", "blueprint"):
        for path in (run.folder / folder).glob("*config.json"):
            edit(path, **TRUST)
        edit(run.folder / folder / "isotrain.json", **TRUST)
    stored = {name: run.record[name] | TRUST for name in ("recipe", "reading")}
    edit(run.folder / "run.json", **stored, **TRUST)

    data = train.options("causal-lm")["train_data"]
    forms = [run, run.model, run.checkpoint(1), run.folder / "adapter"]
    forms.append(shutil.copytree(run.folder / "adapter", tmp_path / "lone-adapter"))
    assert_all_refused(
        remote,
        [
            *(partial(isotrain.evaluate, form, data) for form in forms),
            *(partial(isotrain.predict, form, text="w1") for form in forms),
            *(partial(isotrain.export, form, tmp_path / "exported") for form in forms),
            *(partial(train, "causal-lm", model=form) for form in forms),
            partial(isotrain.export, run, tmp_path / "exported", adapter_only=True),
            partial(isotrain.replay, run, step=2),
            partial(isotrain.train, branch_from=run, output_dir=tmp_path / "b", max_steps=3),
        ],
    )
    assert invoke("compare", run.folder, run.folder).exit_code == 0  # It reads only weights.
    rewind(run, 1)
    assert_all_refused(remote, [partial(train, "causal-lm", **options, output_dir=run.folder)])


def test_a_known_model_ignores_its_code_even_after_a_trusted_run_filled_the_cache(
    remote, train, tiny, capsys
):
    options = {"model": remote.lookalike(), "max_steps": 2, "save_steps": 1}
    with_its_code = train("causal-lm", **options, **TRUST)
    remote.forget()
    capsys.readouterr()
    run = train("causal-lm", **options)
    assert "comes with Python code, which is not run" in capsys.readouterr().err
    assert not remote.was_imported
    stock = train("causal-lm", model=tiny.model("llama"), max_steps=2)
    assert run.model_bytes == stock.model_bytes != with_its_code.model_bytes
    assert "auto_map" not in json.loads((run.model / "config.json").read_text())
    with pytest.raises(InputError, match="drop --trust-remote-code"):
        train("causal-lm", **options, **TRUST, output_dir=rewind(run, 1).folder)


def test_a_tokenizer_that_loads_without_its_code_gets_a_notice(remote, train, tiny, capsys):
    folder = shutil.copytree(tiny.model("gpt2"), remote.folder / "words")
    classes = {"AutoTokenizer": ["tokenization_toy.ToyTokenizer", None]}
    edit(remote.add_code(folder, "tokenization_toy") / "tokenizer_config.json", auto_map=classes)
    run = train("causal-lm", tokenizer=folder, max_steps=1)
    assert "The tokenizer comes with Python code, which is not run" in capsys.readouterr().err
    assert not remote.was_imported
    assert "auto_map" not in (run.model / "tokenizer_config.json").read_text()


def test_a_folders_custom_generate_is_not_imported(remote, train):
    run = train("causal-lm", max_steps=1)
    remote.add_code(run.model / "custom_generate", "layers")
    (run.model / "custom_generate/layers.py").rename(run.model / "custom_generate/generate.py")
    edit(run.model / "generation_config.json", custom_generate=str(run.model), **TRUST)
    assert "prediction" in isotrain.predict(run, text="w1", max_new_tokens=2)
    assert not remote.was_imported


def test_kernels_that_a_config_names_on_the_hub_are_not_used(tmp_path):
    settings = {"attn_implementation": "someone/kernel", "experts_implementation": "sonicmoe"}
    whole = {"model_type": "gemma3", "text_config": settings}
    for config in (settings | {"model_type": "mixtral"}, whole, whole | settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        loaded = load_config(Source("model", tmp_path, None))
        for part in (loaded, loaded.get_text_config()):
            assert (part._attn_implementation, part._experts_implementation) == (None, None)
