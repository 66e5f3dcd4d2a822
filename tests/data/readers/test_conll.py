import pytest

from tests.support.tables import open_content, rows_of

CONLL_U = """\
# newdoc
# text = Vamos al mar
1	Vamos	ir	VERB	V	Mood=Ind	0	root	_	_
2-3	al	_	_	_	_	_	_	_	_
2	a	a	ADP	S	_	4	case	_	_
3	el	el	DET	D	_	4	det	_	_
3.1	ir	ir	VERB	V	_	_	_	_	_
4	mar	mar	NOUN	N	_	1	obl	_	_

# text = # 10 000
1	#	#	SYM	X	_	0	root	_	_
2	10 000	10 000	NUM	Z	_	1	nummod	_	_
"""


@pytest.mark.parametrize("name", ["a.conllu", "a.conll", "a.txt", "a.tsv", "a"])
@pytest.mark.parametrize("content", [CONLL_U, CONLL_U.replace("\n\n", "\n")], ids=["", "no gap"])
def test_conll_u_gives_the_words_and_each_field_that_is_filled_in(tmp_path, name, content):
    table = open_content(tmp_path / name, content)
    assert table.columns == ["tokens", "lemmas", "upos", "xpos", "feats", "head", "deprel"]
    assert [(row["tokens"], row["upos"], row["xpos"]) for row in rows_of(table)] == [
        (["Vamos", "a", "el", "mar"], ["VERB", "ADP", "DET", "NOUN"], list("VSDN")),
        (["#", "10 000"], ["SYM", "NUM"], list("XZ")),
    ]
    assert "2 lines for multiword tokens" in table.notes[-1]


def test_the_number_of_a_token_is_not_the_token(tmp_path):
    table = open_content(tmp_path / "a.conll", "1\ta\tO\n2\tb\tO\n")
    assert rows_of(table) == [{"tokens": ["a", "b"], "tags": ["O", "O"]}]
    layers = "#\tsource\n1\tAnn\tB-PER\tO\n2\tleft\tO\tO\n\n1\tGo\tO\tO\n2\t!\tO\tO\n"
    first, _ = rows_of(open_content(tmp_path / "a.tsv", layers))
    assert first == {"tokens": ["Ann", "left"], "column_3": ["B-PER", "O"], "column_4": ["O", "O"]}


def test_a_token_that_is_a_number_is_a_token(tmp_path):
    table = open_content(tmp_path / "a.conll", "1 CD O\n. . O\nGo VB O\n")
    assert rows_of(table)[0]["tokens"] == ["1", ".", "Go"]


def test_a_header_is_not_a_token(tmp_path):
    table = open_content(tmp_path / "a.conll", "token\ttag\nAnn\tB-PER\n")
    assert rows_of(table) == [{"tokens": ["Ann"], "tags": ["B-PER"]}]
