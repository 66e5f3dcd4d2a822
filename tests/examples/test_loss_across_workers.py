import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("launcher", ["local", pytest.param("ray", marks=pytest.mark.full)])
def test_two_workers_agree_with_one_and_the_stock_trainer_does_not(smoke_test, launcher):
    gaps = smoke_test("loss_across_workers", "--launcher", launcher)
    assert gaps["isotrain"] < 1e-4
    assert gaps["stock"] > 5e-3
