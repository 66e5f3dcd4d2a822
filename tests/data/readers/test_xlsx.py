import datetime

import pytest

from isotrain.config.reading import Reading
from isotrain.data.sources import open_table
from isotrain.errors import InputError
from tests.support.tables import rows_of, save_workbook

TABLE = [["text", "label"], ["good", 1], ["bad", None]]
ROWS = [{"text": "good", "label": "1"}, {"text": "bad", "label": ""}]


def test_cells_read_as_the_sheet_shows_them(tmp_path):
    cells = [
        (0.1 + 0.2, "General", "0.3"),
        (3.0, "General", "3"),
        (1e-7, "General", "0.0000001"),
        (7, "000", "007"),
        (0.07, "0%", "7%"),
        (1.2345, "0.00", "1.2345"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 1, 31), "dd/mm/yyyy", "2024-01-31"),
        ("01", "@", "01"),
        ("a_x000D_\nb", "General", "a\r\nb"),
    ]
    workbook = save_workbook(tmp_path / "a.xlsx", data=[["text"], *[cell[:1] for cell in cells]])
    for row, (_, style, _) in enumerate(cells, 2):
        workbook["data"].cell(row, 1).number_format = style
    workbook.save(tmp_path / "a.xlsx")
    assert [row["text"] for row in rows_of(open_table(tmp_path / "a.xlsx"))] == [
        shown for *_, shown in cells
    ]


def test_the_table_is_found_below_a_title_and_behind_a_sheet_of_notes(tmp_path):
    shifted = [["Survey"], [], *[[None, *row] for row in TABLE]]
    save_workbook(tmp_path / "a.xlsx", notes=[["About"], ["Made in May"]], data=shifted)
    table = open_table(tmp_path / "a.xlsx")
    assert rows_of(table) == ROWS
    assert next(table.batches(1)).places[0].endswith("a.xlsx, row 4")
    assert "read sheet 'data'" in table.notes[0]


def test_two_tables_need_the_sheet_option_or_expected_names(tmp_path):
    path = tmp_path / "a.xlsx"
    save_workbook(path, other=[["id", "city"], [1, "Rome"]], Data=TABLE)
    with pytest.raises(InputError, match=r"'other', 'Data'.*--sheet"):
        open_table(path)
    with pytest.raises(InputError, match="Did you mean 'Data'"):
        open_table(path, Reading(sheet="Date"))
    assert rows_of(open_table(path, expected=["text"])) == ROWS
    assert rows_of(open_table(path, Reading(sheet="data"))) == ROWS
    assert rows_of(open_table(path, Reading(sheet=2))) == ROWS


def test_a_value_beyond_the_header_gets_a_column(tmp_path):
    save_workbook(tmp_path / "a.xlsx", data=[*TABLE, *[["x", 1]] * 600, ["y", 2, None, "check"]])
    rows = rows_of(open_table(tmp_path / "a.xlsx"))
    assert (rows[0]["column_4"], rows[-1]["column_4"]) == ("", "check")


def test_a_formula_that_was_never_computed_is_noted(tmp_path):
    save_workbook(tmp_path / "a.xlsx", data=[*TABLE, ["x", "=1+1"]])
    assert "1 formula with no saved result" in open_table(tmp_path / "a.xlsx").notes[0]


def test_a_cut_workbook_is_refused(tmp_path):
    save_workbook(path := tmp_path / "a.xlsx", data=TABLE)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"not a whole \.xlsx"):
        open_table(path)
