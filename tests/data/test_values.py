import pickle

import pytest

from isotrain.data.columns import find_column, require_column
from isotrain.data.sources import open_table
from isotrain.data.values import NumberReader, as_text, is_blank, looks_like_number
from isotrain.errors import InputError


def read_column(values, decimal=None):
    reader = NumberReader(decimal)
    for value in values:
        reader.observe(value)
    reader = pickle.loads(pickle.dumps(reader))
    return [reader.read(value, "a.csv, line 2", "score") for value in values]


@pytest.mark.parametrize(
    ("values", "decimal", "numbers"),
    [
        (["1.5", " 2 ", "1e-2", 3, 0.5, "\u22124", "25%"], None, [1.5, 2, 0.01, 3, 0.5, -4, 0.25]),
        (["1,234", "2,5", "0,125"], None, [1.234, 2.5, 0.125]),
        (["1,234", "2.5", "1,234,567"], None, [1234, 2.5, 1234567]),
        (["1.234", "1.234,5", "1\u202f234,5"], None, [1234, 1234.5, 1234.5]),
        (["1.234", "3.800"], None, [1.234, 3.8]),
        (["1,234"], "comma", [1.234]),
        (["1,234"], "point", [1234]),
    ],
)
def test_the_column_settles_how_numbers_are_read(values, decimal, numbers):
    assert read_column(values, decimal) == numbers


@pytest.mark.parametrize(
    ("values", "decimal"),
    [(["1,234", "2"], None), (["1.234", "2,5"], None), (["2,5"], "point"), (["2.5"], "comma")],
)
def test_a_doubtful_number_names_the_option(values, decimal):
    with pytest.raises(InputError, match=r"a\.csv, line 2.*--decimal"):
        read_column(values, decimal)


@pytest.mark.parametrize(
    "value",
    ["nan", "inf", "1e999", "1_0", "1 2", "10²", "", None, True, [1], float("nan"), 10**400],
)
def test_what_is_not_a_finite_number_is_refused(value):
    assert not looks_like_number(value)
    with pytest.raises(InputError, match="line 2: column 'score'"):
        read_column([value])


def test_only_empty_cells_are_blank():
    assert all(map(is_blank, [None, "", " \xa0", float("nan")]))
    assert not any(map(is_blank, ["NA", "nan", 0, False]))


def test_scalars_become_text_and_the_rest_is_refused():
    values = [None, 1, 1.0, True, " a ", b"b"]
    assert [as_text(value, "", "") for value in values] == ["", "1", "1.0", "true", " a ", "b"]
    for value, cause in [(["a"], "a list"), ({}, "an object"), ("a\ud83d", "lone surrogate")]:
        with pytest.raises(InputError, match=f"here: column 'text' .*{cause}"):
            as_text(value, "here", "text")


def test_columns_are_found_despite_case_and_spacing():
    table = open_table([{" Review Text": 1, "Label": 1, "label ": 1}])
    assert find_column(table, "review_text") == " Review Text"
    assert find_column(table, "Label") == "Label"
    assert find_column(table, "label") is None
    with pytest.raises(InputError, match=r"several columns.*--label-column"):
        require_column(table, "label", "label_column")
    with pytest.raises(InputError, match=r"Did you mean 'Label'.*--label-column"):
        require_column(table, "Lable", "--label-column")
