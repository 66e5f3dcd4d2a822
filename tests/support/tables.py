"""Writing small data files and reading them back as dicts."""

import openpyxl

from isotrain.config.reading import Reading
from isotrain.data.readers.purpose import Purpose
from isotrain.data.sources import open_table

LANGUAGE_MODEL = Purpose()
CLASSIFIER = Purpose(running_text=lambda: False)
PREDICTION = Purpose(running_text=lambda: False, predicting=True, split_option="--split")


def rows_of(table, size=3):
    return [
        dict(zip(batch.columns, values, strict=True))
        for batch in table.batches(size)
        for values in zip(*batch.columns.values(), strict=True)
    ]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def open_content(path, content, expected=(), purpose=None, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_table(path, Reading(**options), expected=expected, purpose=purpose)


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook
