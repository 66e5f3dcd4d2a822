from huggingface_hub import errors

from isotrain.models.source import fetch


def test_a_model_that_transformers_cached_is_used_offline(tiny, monkeypatch):
    def offline(*_, **__):
        raise errors.IncompleteSnapshotError("modules.json is missing", str(tiny.model("bert")))

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    assert fetch("owner/name", weights=True, option="--model").folder == tiny.model("bert")
