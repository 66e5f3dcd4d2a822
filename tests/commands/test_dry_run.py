import isotrain
from tests.support.tiny import make_rows, write_rows


def test_it_shows_rows_labels_cuts_overlap_and_an_example(train, tmp_path):
    rows = [{"text": "w1 w2", "label": "low"}, *make_rows("classification", 8)]
    rows += [{"text": "w3 " * 40, "label": "rare"}, {"text": "w4", "label": ""}]
    data = write_rows(tmp_path / "train.jsonl", rows)
    held_out = write_rows(tmp_path / "dev.jsonl", [rows[0], {"text": "w39", "label": "top"}])
    options = train.options("classification", train_data=data, eval_data=held_out, max_length=30)
    shown = isotrain.dry_run(**options)
    for expected in (
        "Task: classification, with text from 'text', label from 'label'.",
        "Classes with only one training row: 'rare'.",
        f"1 row cut to 30 tokens ({data}, line 10).",
        f"1 row skipped for having no label ({data}, line 11).",
        "Training: 10 rows make 10 examples.",
        "longest 30.",
        "Overlap: 1 evaluation rows",
        "4  'low'",
        "[CLS] w1 w2 [SEP] -> ⟦low⟧",
    ):
        assert expected in shown
    assert not options["output_dir"].exists()


def test_it_marks_the_supervised_tokens_of_a_chat(tiny):
    rows = [{"question": "w1", "answer": "w2 w3"}]
    shown = isotrain.dry_run(model=tiny.model("llama"), train_data=rows)
    assert shown.endswith("<start>User:\nw1\nAssistant:\n⟦w2 w3<end>⟧")
