"""isotrain's own programs raise no false alarm."""

from pathlib import Path

import pytest

from isotrain.checks.audit.messages import as_text

ROOT = Path(__file__).parents[3]
EXAMPLES = [file for file in ROOT.glob("examples/*.py") if "__main__" in file.read_text()]
ESSENTIAL = ["training rows", "starting weights", "gradient", "global batch", "learning rate"]


def require_clean(report):
    print(as_text(report))
    assert report.faults == []
    assert {check: report.findings[check].verdict for check in ESSENTIAL} == dict.fromkeys(
        ESSENTIAL, "passed"
    )


@pytest.mark.full
@pytest.mark.parametrize("example", sorted(EXAMPLES), ids=lambda file: file.stem)
def test_an_example_is_clean(audit, example):
    require_clean(audit(example, "--smoke-test"))


@pytest.mark.full
def test_isotrains_engine_is_clean_whatever_workers_the_script_asks_for(audit, written, tiny):
    recipe = tiny.recipe("classification", dropout=0.1) | {"epochs": 2, "workers": 4}
    recipe |= {"eval_data": tiny.data("classification", 11, seed=1), "output_dir": "run"}
    recipe = {name: str(value) for name, value in recipe.items()}
    require_clean(audit(written(f"import isotrain\nisotrain.train(**{recipe!r})")))
