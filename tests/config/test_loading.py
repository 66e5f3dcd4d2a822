import pytest

from isotrain import InputError
from isotrain.config.commands import TrainOptions
from isotrain.config.loading import load_options
from isotrain.data.sources import open_table
from tests.support.tables import rows_of

REQUIRED = "model: m\ntrain-data: rows.csv\n"


def load(tmp_path, text, **given):
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    return load_options(TrainOptions, tmp_path / "c.yaml", given)


def test_yaml_values_mean_what_their_flags_mean(tmp_path):
    text = "workers: 2:8\nlauncher: ray\nlearning_rate: 1e-4\nlabel_column: no\nseed: 010\n"
    text += "from_scratch: true\nfreeze: [a, b]\nruntime_env: {pip: [peft]}\nepochs:\n"
    options = load(tmp_path, "\ufeff" + REQUIRED + text)
    assert (options.worker_range, options.learning_rate, options.seed) == ((2, 8), 1e-4, 10)
    assert (options.label_column, options.from_scratch, options.epochs) == ("no", True, None)
    assert (options.freeze, options.runtime_env) == (["a", "b"], {"pip": ["peft"]})


def test_flags_win_over_the_file(tmp_path):
    options = load(tmp_path, REQUIRED + "epochs: 2\nseed: 5\n", epochs="7", seed=None)
    assert (options.epochs, options.seed) == (7, 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REQUIRED + "lerning_rate: 1", "line 3: unknown option.*Did you mean 'learning_rate'"),
        (REQUIRED + "train_data: b.csv", "line 3: 'train_data' is set twice"),
        (REQUIRED + "epochs: many", "--epochs can't be 'many'"),
        ("train_data: rows.csv", "--model is required"),
        ("- model", "must hold `option: value` lines"),
        ("model: [", "not valid YAML"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


def test_a_list_of_data_in_yaml_is_files_and_not_rows(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"row of {name}")
    options = load(tmp_path, f"model: m\ntrain_data: [{tmp_path}/a.txt, {tmp_path}/b.txt]")
    assert rows_of(open_table(options.train_data)) == [{"text": f"row of {n}"} for n in "ab"]
