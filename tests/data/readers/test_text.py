import pytest

from isotrain.errors import InputError
from tests.support.tables import open_content, rows_of


@pytest.mark.parametrize(
    ("unit", "texts"),
    [
        ("line", [" a ", "b\u2028c\x0cd", "NA"]),
        ("paragraph", [" a \nb\u2028c\x0cd", "NA"]),
        ("file", [" a \nb\u2028c\x0cd\n \n\nNA"]),
    ],
)
def test_text_is_cut_by_the_chosen_unit(tmp_path, unit, texts):
    content = "\ufeff a \r\nb\u2028c\x0cd\r\n \r\n\r\nNA"
    table = open_content(tmp_path / "a.txt", content, text_unit=unit)
    assert rows_of(table) == [{"text": text} for text in texts]


@pytest.mark.parametrize(
    "content",
    [
        '#\tO\n"\tO\nRome\tB-LOC\n\t\nGo\tO\n',
        '-DOCSTART- -X- O\n\n# X O\n" X O\nRome NNP B-LOC\n\n\nGo VB O',
        '# sent_id = 1\r\n# O\r\n" O\r\nRome  B-LOC \r\n\r\nGo O\r\n',
    ],
)
def test_conll_gives_tokens_and_tags(tmp_path, content):
    assert rows_of(open_content(tmp_path / "a.conll", content)) == [
        {"tokens": ["#", '"', "Rome"], "tags": ["O", "O", "B-LOC"]},
        {"tokens": ["Go"], "tags": ["O"]},
    ]


def test_conll_without_tags_gives_tokens(tmp_path):
    table = open_content(tmp_path / "a.txt", "a\nb\n\nc\n", data_format="conll")
    assert rows_of(table) == [{"tokens": ["a", "b"]}, {"tokens": ["c"]}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tO\n\nb\n", "line 3: found 1 field"),
        ("".join(f"{n}\ta\tO\n" for n in range(1, 9)) + "x\tb\tO\n", "line 9: .*token's number"),
    ],
)
def test_conll_that_would_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        open_content(tmp_path / "a.conll", content)
