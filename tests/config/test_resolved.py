import json
from pathlib import Path

import pytest

from isotrain.config.resolved import OWN_MODEL, parse_recipe

STORED = Path(__file__).parents[1] / "fixtures/format-1/run/run.json"


@pytest.mark.parametrize("changes", [{}, {"task": OWN_MODEL}], ids=["built-in", "own-model"])
def test_a_stored_recipe_keeps_a_setting_that_this_version_lacks(changes):
    stored = json.loads(STORED.read_text())["recipe"] | changes | {"added_later": 3}
    assert parse_recipe(stored).model_dump()["added_later"] == 3
