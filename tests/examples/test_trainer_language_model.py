import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("launcher", ["local", pytest.param("ray", marks=pytest.mark.full)])
def test_it_evaluates_and_saves_each_epoch_then_generates_as_one_worker_does(smoke_test, launcher):
    alone, expected = smoke_test("trainer_language_model", "--workers", 1, "--launcher", "local")
    result, answers = smoke_test("trainer_language_model", "--launcher", launcher)
    first, second, _ = result.history
    assert (first["epoch"], second["epoch"]) == (1, 2)
    assert second["eval_loss"] < first["eval_loss"]
    assert result.checkpoint.endswith("checkpoint-000002")
    for report, reference in zip(result.history, alone.history, strict=True):
        assert report["loss"] == pytest.approx(reference["loss"], abs=1e-4)
        assert report["eval_loss"] == pytest.approx(reference["eval_loss"], abs=1e-4)
    assert answers == expected
    assert [bool(answer["prediction"]) for answer in answers] == [True] * 3
