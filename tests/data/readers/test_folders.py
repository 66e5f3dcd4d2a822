"""Which files of a folder are read, and that every other one is named."""

import gzip
from dataclasses import replace

import pytest

from isotrain.config.reading import Reading
from isotrain.data import indexed
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.sources import open_table
from isotrain.errors import InputError
from tests.support.tables import CLASSIFIER, LANGUAGE_MODEL, PREDICTION, rows_of, write_files

each_purpose = pytest.mark.parametrize("purpose", [CLASSIFIER, LANGUAGE_MODEL], ids=["cls", "lm"])


def named_rows(folder, names):
    """Write files with one row each, whose text is the file's name."""
    tables = {name: f"text,label\n{name},x\n" for name in names if name.endswith(".csv")}
    return write_files(folder, {name: f"{name}\n" for name in names} | tables)


def texts(table):
    return [row["text"] for row in rows_of(table)]


@each_purpose
@pytest.mark.parametrize(
    "clutter",
    [
        ["a.txt", "b.txt", "c.txt"],
        ["README.md", "LICENSE", "labels.txt", "sample_submission.csv", "train.py", "logo.png"],
        ["extra.csv", "more.csv", "unlabelled.csv"],
        ["train_notes.txt", "test_labels.csv", "docs/a.txt", "docs/b.txt", "old/c.txt"],
    ],
    ids=lambda names: names[0],
)
def test_other_files_change_no_split_and_are_all_named(tmp_path, clutter, purpose):
    named_rows(tmp_path, ["train.csv", "test.csv", *clutter])
    table = open_table(tmp_path, purpose=purpose)
    assert texts(table) == ["train.csv"]
    assert all(repr(name) in " ".join(table.notes) for name in ["test.csv", *clutter])
    for split in (HELD_OUT, "test"):
        assert texts(open_table(tmp_path, split=split, purpose=purpose)) == ["test.csv"]


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("TrainSet.csv", "TestSet.csv"),
        ("trainingdata.csv", "testdata.csv"),
        ("imdbTrain.csv", "imdbTest.csv"),
        ("imdbtrain.csv", "imdbtest.csv"),
        ("train.csv", "publictest.csv"),
        ("train.csv", "tests.csv"),
        ("train_data/a.csv", "test_data/a.csv"),
        ("train-v1.1.csv", "dev-v1.1.csv"),
        ("wnut17train.csv", "emerging.dev.csv"),
        ("eng.train", "eng.testa"),
        ("train.data", "valid.data"),
        ("wiki.train.raw", "wiki.valid.raw"),
        ("training_data_train.csv", "training_data_test.csv"),
        ("train_test_split/train.csv", "train_test_split/test.csv"),
        ("training/rows.csv", "training/val.csv"),
        ("train_val.csv", "test.csv"),
        ("SemEval-train.csv", "SemEval-test.csv"),
        ("data.csv", "test.csv"),
        ("reviews.csv", "reviews_test.csv"),
        ("corpus.txt", "held-out.txt"),
        ("train.txt", "test.csv"),
        ("train.csv", "development.csv"),
        ("train.csv", "validate.csv"),
        ("train.csv", "held_out.csv"),
        ("data/train-00000-of-00001.csv", "data/validation-00000-of-00001.csv"),
    ],
)
def test_a_held_out_file_is_known_by_any_usual_name(tmp_path, training, held_out):
    named_rows(tmp_path, [training, held_out, "notes.md", "README.txt"])
    assert texts(open_table(tmp_path)) == [training]
    assert texts(open_table(tmp_path, split=HELD_OUT)) == [held_out]


@pytest.mark.parametrize(
    "names",
    [
        ["contest.csv", "interval.csv", "latest.csv", "testimony.csv", "train.csv"],
        ["child_development.csv", "devices.csv", "HumanEval.csv", "values.csv"],
        ["a.txt", "b.txt", "c.txt", "night-train.txt", "notes.txt", "the-test-of-time.txt"],
        ["blood_test_results.csv", "scans.csv"],
    ],
    ids=lambda names: names[0],
)
def test_names_that_only_resemble_a_split_are_all_read(tmp_path, names):
    assert texts(open_table(named_rows(tmp_path, names))) == names


def test_a_doubtful_name_that_is_trained_on_is_pointed_out(tmp_path):
    (note,) = open_table(named_rows(tmp_path, ["a.txt", "b.txt", "driving-test.txt"])).notes
    assert "'driving-test.txt' is trained on" in note


def test_conll_2003_has_three_splits(tmp_path):
    named_rows(tmp_path, ["eng.train", "eng.testa", "eng.testb", "notes.txt"])
    for split, name in {HELD_OUT: "eng.testa", "testa": "eng.testa", "test": "eng.testb"}.items():
        assert texts(open_table(tmp_path, split=split)) == [name]


def test_split_files_of_text_win_over_the_tables_that_describe_them(tmp_path):
    named_rows(tmp_path, ["train.txt", "test.txt", "sources.csv", "counts.csv"])
    assert texts(open_table(tmp_path)) == ["train.txt"]


def test_a_classifier_skips_notes_beside_tables_of_any_extension(tmp_path):

    write_files(tmp_path, {"a.data": "a fine film\t1\n", "x.txt": "Ask Ann.", "y.txt": "To do"})
    table = open_table(tmp_path, purpose=CLASSIFIER)
    assert rows_of(table) == [{"column_1": "a fine film", "column_2": "1"}]
    assert "skipped 2 files: 'x.txt', 'y.txt'" in table.notes[0]


@each_purpose
@pytest.mark.parametrize("content", ["text,label\na,x\n", "prompt,completion\na,b\n"])
def test_a_few_notes_are_no_rows_of_a_table_without_splits(tmp_path, content, purpose):
    write_files(named_rows(tmp_path, ["a.txt", "b.txt", "c.txt"]), {"rows.csv": content})
    assert len(rows_of(open_table(tmp_path, purpose=purpose))) == 1


def test_a_corpus_may_mix_text_files_and_tables_of_text(tmp_path):
    write_files(named_rows(tmp_path, ["a.txt", "b.txt"]), {"c.jsonl": '{"text": "c"}'})
    assert texts(open_table(tmp_path)) == ["a.txt", "b.txt", "c"]


def test_a_pattern_is_split_like_a_folder_except_for_prediction(tmp_path):
    pattern = f"{named_rows(tmp_path, ['dev.csv', 'test.csv', 'train.csv'])}/*.csv"
    assert texts(open_table(pattern)) == ["train.csv"]
    assert texts(open_table(pattern, split=HELD_OUT)) == ["dev.csv"]
    assert len(texts(open_table(pattern, split=HELD_OUT, purpose=PREDICTION))) == 3
    asked = open_table(f"{tmp_path}/test*.csv")
    assert (texts(asked), asked.notes) == (["test.csv"], [])


def test_a_list_that_mixes_splits_is_read_whole_with_a_note(tmp_path):
    paths = [named_rows(tmp_path, ["train.csv", "test.csv"]) / n for n in ("train.csv", "test.csv")]
    for split, odd in ((None, "test.csv"), (HELD_OUT, "train.csv")):
        table = open_table(paths, split=split)
        assert texts(table) == ["train.csv", "test.csv"]
        assert f"{odd}', which is read with the others" in table.notes[0]


def test_a_lone_split_is_not_used_for_the_other_purpose_in_silence(tmp_path):
    evaluated = open_table(named_rows(tmp_path / "a", ["train.csv"]), split=HELD_OUT)
    assert "no validation or test split" in evaluated.notes[0]
    assert "It is trained on" in open_table(named_rows(tmp_path / "b", ["test.csv"])).notes[0]
    with pytest.raises(InputError, match="no training file"):
        open_table(named_rows(tmp_path / "b", ["train.zip"]))


@pytest.mark.parametrize("source", ["", "/a.*"])
def test_a_gzip_file_beside_its_unpacked_copy_is_skipped(tmp_path, source):
    write_files(tmp_path, {"a.csv": "text\na\n", "a.csv.gz": gzip.compress(b"text\na\n")})
    table = open_table(f"{tmp_path}{source}")
    assert texts(table) == ["a"]
    assert "skipped 1 file: 'a.csv.gz'" in table.notes[0]


REVIEWS = {
    f"{split}/{label}/{n}_7.txt": f"{split} {label} {n}.\nMore.\n"
    for split, labels in {"train": ["neg", "pos", "unsup"], "test": ["neg", "pos"]}.items()
    for label in labels
    for n in range(4)
} | {"README": "About", "imdb.vocab": "a", "imdbEr.txt": "0.1", "train/urls_pos.txt": "a"}


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_folder_for_each_class_gives_a_classifier_one_labelled_row_a_file(tmp_path, split):
    write_files(tmp_path, REVIEWS)
    rows = [
        {"text": f"{split} {label} {n}.\nMore.", "label": label}
        for label in ("neg", "pos")
        for n in range(4)
    ]
    table = open_table(tmp_path, split=split, purpose=CLASSIFIER)
    assert rows_of(table) == rows
    for unread in ("README", "imdb.vocab", "imdbEr.txt", "train/unsup/", "train/urls_pos.txt"):
        assert repr(unread) in " ".join(table.notes)
    for source in (tmp_path / split, f"{tmp_path}/{split}/*/*.txt"):
        assert rows_of(open_table(source, purpose=CLASSIFIER)) == rows
    trained = replace(PREDICTION, classes=["neg", "pos"])
    assert rows_of(open_table(tmp_path, split=split, purpose=trained)) == rows


@pytest.mark.parametrize(
    "names",
    [
        ["news-train/sci.med/101", "news-train/rec.autos/102", "news-test/sci.med/103"],
        ["sci.med/train/1.txt", "rec.autos/train/2.txt", "sci.med/test/3.txt"],
        ["all/sci.med/fold1/1.txt", "all/rec.autos/fold1/2.txt"],
    ],
    ids=lambda names: names[0],
)
def test_the_class_is_the_first_folder_that_differs_and_is_no_split(tmp_path, names):
    rows = rows_of(open_table(named_rows(tmp_path, names), purpose=CLASSIFIER))
    assert rows == [
        {"text": names[1], "label": "rec.autos"},
        {"text": names[0], "label": "sci.med"},
    ]


def test_a_class_may_be_called_like_a_split(tmp_path):
    names = [f"{split}/{label}/1.txt" for split in ("train", "test") for label in ("dev", "train")]
    rows = rows_of(
        open_table(named_rows(tmp_path / "a", [*names, "train/bus/1.txt"]), purpose=CLASSIFIER)
    )
    assert [row["label"] for row in rows] == ["bus", "dev", "train"]


@pytest.mark.parametrize("purpose", [LANGUAGE_MODEL, PREDICTION], ids=["lm", "prediction"])
def test_text_in_subfolders_stays_lines_where_no_classes_are_wanted(tmp_path, purpose):
    write_files(tmp_path, {"plays/a.txt": "one\ntwo\n", "poems/b.txt": "three\n", "c.txt": "four"})
    rows = [{"text": text} for text in ("four", "one", "two", "three")]
    assert rows_of(open_table(tmp_path, purpose=purpose)) == rows


def test_class_folders_can_be_asked_for(tmp_path):
    named_rows(tmp_path, ["a/1.txt", "b/2"])
    table = open_table(tmp_path, Reading(data_format="class-folders"))
    assert [row["label"] for row in rows_of(table)] == ["a", "b"]


def test_folders_of_tables_are_not_classes(tmp_path):
    write_files(tmp_path, {f"{site}/rows.txt": "a fine film\t1\nso dull\t0\n" for site in "ab"})
    assert open_table(tmp_path, purpose=CLASSIFIER).columns == ["column_1", "column_2"]


def test_own_code_gets_the_split_that_its_data_is_named_for_and_is_told(tmp_path):
    named_rows(tmp_path, ["train.csv", "test.csv"])
    for name, file in (("train_data", "train.csv"), ("eval_data", "test.csv")):
        said = []
        assert [row["text"] for row in indexed.rows_of(tmp_path, name, said.append)] == [file]
        assert f"({file!r}), and not" in said[0]
        assert "--" not in said[0]


@pytest.mark.parametrize("extension", ["md", "txt"])
@pytest.mark.parametrize(
    "topics",
    [
        "api faq install intro testing training",
        "api config evaluation install intro notes",
        "api dev/setup development install intro",
        "config install intro training",
    ],
)
def test_the_topics_of_documents_mark_no_splits_or_companions(tmp_path, topics, extension):
    names = [f"{topic}.{extension}" for topic in topics.split()]
    for split in (None, "all", HELD_OUT):
        assert texts(open_table(named_rows(tmp_path, names), split=split)) == names


def test_a_document_that_may_be_a_test_file_is_pointed_out(tmp_path):
    (note,) = open_table(named_rows(tmp_path, ["a.txt", "b.txt", "test.txt"])).notes
    assert "'test.txt' is trained on" in note


def test_train_and_test_texts_stay_splits_among_many_notes(tmp_path):
    named_rows(tmp_path, ["train.txt", "valid.txt", "test.txt", *(f"{n}.txt" for n in "abcde")])
    assert texts(open_table(tmp_path)) == ["train.txt"]
    assert texts(open_table(tmp_path, split=HELD_OUT)) == ["valid.txt"]


@each_purpose
def test_a_note_on_training_does_not_replace_the_table(tmp_path, purpose):
    named_rows(tmp_path, ["rows.csv", "training.md"])
    assert texts(open_table(tmp_path, purpose=purpose)) == ["rows.csv"]


@pytest.mark.parametrize("prefixes", [["train_", "val_", "test_"], ["train_"], [""]])
def test_a_list_of_classes_beside_plain_texts_is_not_the_data(tmp_path, prefixes):
    files = {"mapping.txt": "0\tsad\n1\tglad\n"}
    for prefix in prefixes:
        files[f"{prefix}text.txt"] = "It rained all day.\nWe won.\n" * 2
        files[f"{prefix}labels.txt"] = "0\n1\n" * 2
    with pytest.raises(InputError, match=r"can't tell whether.*columns of one table"):
        open_table(write_files(tmp_path, files), purpose=CLASSIFIER)


@pytest.mark.parametrize("data_format", [None, "class-folders"])
@pytest.mark.parametrize(
    "classes",
    ["invalid valid", "design dev support test", "billing sales testing training", "bus train"],
)
def test_class_folders_named_like_splits_are_all_classes(tmp_path, classes, data_format):
    named_rows(tmp_path, [f"{label}/1.txt" for label in classes.split()])
    for split in (None, HELD_OUT):
        table = open_table(
            tmp_path, Reading(data_format=data_format), split=split, purpose=CLASSIFIER
        )
        assert [row["label"] for row in rows_of(table)] == classes.split()


@pytest.mark.parametrize("tops", [["data", "test"], ["train", "test", "extra"]])
def test_folders_of_splits_beside_another_folder_are_no_classes(tmp_path, tops):
    named_rows(tmp_path, [f"{top}/{label}/1.txt" for top in tops for label in ("neg", "pos")])
    rows = [{"text": f"{tops[0]}/{label}/1.txt", "label": label} for label in ("neg", "pos")]
    assert rows_of(open_table(tmp_path, purpose=CLASSIFIER)) == rows
