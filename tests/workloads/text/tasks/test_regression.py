import pytest

ROWS = [{"text": f"w{n}", "label": 40.5 + n} for n in range(5)]


@pytest.mark.parametrize("changes", [{}, {"from_scratch": True}, {"lora_rank": 2}])
def test_a_new_head_starts_at_the_mean_and_a_trained_one_stays(train, changes):
    still = {"max_steps": 1, "learning_rate": 0}
    first = train("regression", train_data=ROWS, **still, **changes)
    assert first.weights["classifier.bias"].item() == 42.5
    again = train("regression", model=first.model, train_data=ROWS[:2], **still)
    assert again.weights["classifier.bias"].item() == 42.5
