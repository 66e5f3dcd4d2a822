import codecs
import gzip

import pytest

from isotrain.data.readers import base
from isotrain.errors import InputError
from tests.support.tables import open_content, rows_of

CLEAN = 'text,label\n"Great, a fine café",pos\nNot for me at all,neg\n"Two\nlines",pos\n'
ROWS = [
    {"text": "Great, a fine café", "label": "pos"},
    {"text": "Not for me at all", "label": "neg"},
    {"text": "Two\nlines", "label": "pos"},
]


def ending(end):
    return CLEAN.replace("\n", end).replace(f"Two{end}", "Two\n")


def separated(mark):
    return CLEAN.replace(",", mark).replace(f"Great{mark}", "Great,")


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: open_content(tmp_path / "a.csv", content, **options)


SAVED_FORMS = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "crlf": ending("\r\n"),
    "cr": ending("\r"),
    "doubled cr": ending("\r\r\n"),
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "pipes": separated("|"),
    "spaces after commas": separated(", "),
    "sep line": "sep=:\n" + separated(":"),
    "title": "Reviews\n\n" + CLEAN,
    "padded title": "Reviews,\n,\n" + CLEAN,
    "title with a comma": "Reviews, all of them\n" + CLEAN,
    "export details": "Exported:,2024-01-05\nRows:,3\n\n" + CLEAN,
    "empty rows": CLEAN.replace("neg\n", "neg\n\n  \n,\n") + ",\n\n",
    "empty last column": ending(",\n"),
    "separator after data only": ending(",\n").replace("label,", "label"),
    "joined files": CLEAN.replace("neg\n", "neg\n\ufefftext,label\n"),
    "no last line end": CLEAN.rstrip(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_gives_the_rows_of_the_clean_file(read, form):
    assert rows_of(read(SAVED_FORMS[form])) == ROWS


def test_spaces_after_separators_are_dropped_though_quoted_cells_have_none(read):
    table = read('id, text, label\n1,"a, b", x\n2," c", y\n')
    assert [list(row.values()) for row in rows_of(table)] == [["1", "a, b", "x"], ["2", " c", "y"]]


def test_values_stay_as_typed(read):
    labels = ["NA", "None", "null", "01", "1", "1.0", " x "]
    table = read("id,text,label\n" + "".join(f"007,nan\u2028x,{label}\n" for label in labels))
    assert rows_of(table) == [{"id": "007", "text": "nan\u2028x", "label": x} for x in labels]
    assert table.notes == []


def test_places_count_the_lines_of_the_file(read):
    (batch,) = read("Title\n" + CLEAN + "last,neg\n").batches(9)
    assert [place.split("a.csv, ")[1] for place in batch.places] == [
        "line 3",
        "line 4",
        "line 5",
        "line 7",
    ]


def test_what_was_skipped_is_noted(read):
    notes = " ".join(read("Title\ntext,label,\na,x,\n,,\nb,y,\nTotal,2,\n").notes)
    for fact in ("1 line of text above", "1 empty row", "1 column with no name", "'Total'"):
        assert fact in notes


@pytest.mark.parametrize(
    ("content", "columns", "count"),
    [
        ("A man sings.,A man is singing.,4.5\nA cat sits.,It rains.,0.2\n", 3, 2),
        ("good,pos\nbad,neg\nfine,pos\n", 2, 3),
        ("good;1,5\nbad;2,5\n", 2, 2),
        ("Oh, it was a fine day\tpos\nNo, it was not\tneg\n", 2, 2),
        ("It was a fine day.\nIt rained, and then stopped.\nWe all went home.\n", 1, 3),
        ("what is it,question\nshut the door,order\nwho is there,question\n", 2, 3),
        ("no label yet,\ngood,pos\nbad,neg\nfine,pos\n", 2, 4),
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(read, content, columns, count):
    table = read(content)
    assert table.columns == [f"column_{number + 1}" for number in range(columns)]
    assert len(rows_of(table)) == count
    assert "no header" in " ".join(table.notes)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (" Text ,LABEL\na,b\n", [" Text ", "LABEL"]),
        (",Satz,Klasse\n0,gut,a\n1,schlecht,b\n", ["column_1", "Satz", "Klasse"]),
        ("Umfrage\nSatz;Note\ngut;1,5\nschlecht;4,5\n", ["Satz", "Note"]),
        ("text,text,text_2\na,b,c\n", ["text", "text_3", "text_2"]),
        ("What did you think of us?,Stars\nIt was a fine day.,5\nI did not like it.,1\n", None),
        ("0,1\nit was a fine day,1\nit was not so fine,0\n", ["0", "1"]),
        ("Item,,Verdict,\nid,text,label,score\n1,a,x,2\n", ["id", "text", "label", "score"]),
    ],
)
def test_the_header_is_found(read, content, columns):
    assert read(content).columns == (columns or content.split("\n")[0].split(","))


def test_a_doubtful_header_is_settled_by_an_option_or_by_the_expected_names(read):
    content = "What did you think of us?,Mood\n" + "".join(
        f"Day {n} was fine.,glad\n" for n in range(4)
    )
    with pytest.raises(InputError, match=r"line 1: can't tell.*--header-row 1"):
        read(content)
    assert len(rows_of(read(content, header_row=1))) == 4
    assert len(rows_of(read(content, header_row=0))) == 5
    assert len(rows_of(read(content, expected=["mood"]))) == 4


def test_a_single_column_keeps_commas_and_blank_texts(read):
    table = read('text\nOh, fine\n""\n   \n"a ""b"", c"\n\nYes, no, maybe\n')
    assert [row["text"] for row in rows_of(table)] == [
        "Oh, fine",
        "",
        "   ",
        'a "b", c',
        "Yes, no, maybe",
    ]


@pytest.mark.parametrize("text", ['a 5" disk', '"Hello" she said', '"Never closed', 'ends so"'])
@pytest.mark.parametrize("after", ["plain", '"quoted, well"'])
def test_a_stray_quote_is_text_and_swallows_nothing(read, text, after):
    table = read(f"text,label\n{text},pos\nnext,neg\n{after},pos\n")
    assert [row["text"] for row in rows_of(table)] == [text, "next", after.strip('"')]


def test_quotes_escaped_with_a_backslash_are_read(read):
    assert rows_of(read('text,label\n"say \\"hi\\", ok",x\n'))[0]["text"] == 'say "hi", ok'


def test_two_stray_quotes_that_pair_up_are_refused_until_an_option_settles_it(read):
    content = 'text,label\nfine,pos\nbad,neg\n"opens,pos\nmiddle,neg\na disk of 5",pos\n'
    with pytest.raises(InputError, match=r"line 4: .*runs to line 6.*--quoting none"):
        read(content)
    assert len(rows_of(read(content, quoting="none"))) == 5
    assert len(rows_of(read(content, quoting="standard"))) == 3


def test_a_real_multiline_cell_with_commas_is_not_suspected(read):
    assert len(rows_of(read('text,label\n"Hello, you\nbye",pos\nbad,neg\n'))) == 2


def test_a_tsv_that_never_quotes_keeps_all_its_quotes(read):
    table = read('text\tlabel\n"Whole"\ta\n"Part" of it\tb\n')
    assert [row["text"] for row in rows_of(table)] == ['"Whole"', '"Part" of it']


def test_a_quote_opened_on_every_line_takes_linear_time(read):
    assert len(rows_of(read("text,label\n" + 'a","b\n' * 20_000, delimiter=","), 999)) == 20_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,x\nb, and c,y\nd,x\n", "line 3: found 3 cells"),
        ("text,label\na,x\nb, and c,\nd,x\n", "line 3: found 3 cells"),
        ("text,label\na,x\nbroken\nline,y\n", "line 3: found 1 cell"),
        ('text,label\na,x\n"cut, sho', "line 3: a quote is not closed"),
        ("a,b;c\nd,e;f\n", "--delimiter"),
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("text,label\ncafé,x\n".encode() + b"caf\xe9,y\n", "line 3: this is not UTF-8"),
        (b"text,label\n\x01\x02\xff\x03,x\n", "line 2: .*--encoding"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        ("text,label\n{},x\n".format("Фильм").encode("cp1251"), "line 2: .*--encoding"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), r"old \.xls"),
        ("<!DOCTYPE html><html>", "web page"),
    ],
)
def test_a_broken_or_ambiguous_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Это очень хороший фильм и мне он понравился больше всех"),
        ("cp932", "この映画はとても面白かったので、もう一度見たいと思います。"),
        ("gb18030", "这部电影非常好看我想再看一遍因为它的故事很有意思"),
        ("cp1250", "Zażółć gęślą jaźń bo książka była świetna"),
        ("cp1250", "Příliš žluťoučký kůň měl velmi pěkný den"),
        ("cp1254", "Bu film çok güzeldi ve değişik bir şeydi"),
        ("mac_roman", "Un café très agréable"),
    ],
)
def test_another_code_page_is_read_right_or_refused(read, encoding, text):
    content = ("text,label\n" + f"{text},x\n" * 20).encode(encoding)
    assert rows_of(read(content, encoding=encoding))[0]["text"] == text
    try:
        outcome = rows_of(read(content))[0]["text"]
    except InputError as error:
        outcome = str(error)
    assert outcome == text or "--encoding" in outcome


def test_a_wrong_encoding_option_names_the_line(read):
    with pytest.raises(InputError, match="line 2: this is not utf-8"):
        read(CLEAN.encode("cp1252"), encoding="utf8")


def test_a_book_fits_in_a_cell(read):
    book = "A line of it, and more.\n" * 50_000
    assert rows_of(read(f'text,label\n"{book}",x\n')) == [{"text": book, "label": "x"}]


@pytest.mark.parametrize("cell", ["x" * 2000, '"' + "x\n" * 1000 + '"'], ids=["line", "lines"])
def test_a_row_past_the_limit_is_refused(read, monkeypatch, cell):
    monkeypatch.setattr(base, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line 2: the row is longer than the limit"):
        read(f"text,label\n{cell},x\n")


def test_a_file_that_shrinks_between_passes_is_refused(read, tmp_path):
    table = read(CLEAN)
    (tmp_path / "a.csv").write_text("text,label\na,b\n")
    with pytest.raises(InputError, match="changed while it was being read"):
        rows_of(table)
