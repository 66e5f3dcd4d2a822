import shutil
from html.parser import HTMLParser

import pytest
from sklearn.metrics import precision_recall_fscore_support
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import isotrain
from isotrain.runs.confusions import read_confusions
from isotrain.runs.report import Ranking, write_report
from isotrain.runs.storage import Folder
from tests.support.runs import invoke, rewind
from tests.support.tiny import make_rows, write_rows

HOSTILE = '</td><script>alert("$x^")</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links, self.dashed = [], [], [], 0
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        self.dashed += "dasharray" in dict(attributes).get("style", "")

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.mark.charts
def test_a_run_ends_with_a_page_that_stands_alone_and_keeps_text_as_text(train, tmp_path):
    rows = make_rows("classification", 37)
    rows = [row | {"label": HOSTILE} if row["label"] == "low" else row for row in rows]
    options = {"train_data": write_rows(tmp_path / "rows.jsonl", rows), "eval_fraction": 0.3}
    options |= {"max_steps": 6, "save_steps": 3, "output_dir": tmp_path / "<b>run"}
    rewind(train("classification", **options), 3)
    page = Page(train("classification", workers=2, **options).folder / "report.html")
    assert {"script", "b"}.isdisjoint(page.tags)
    assert {HOSTILE, "<b>run", "Commonest confusions", "global_batch_size"} <= set(page.texts)
    assert {"Training loss", "Evaluation accuracy", "Tokens a second"} <= set(page.texts)
    assert all(link.startswith("#") for link in page.links)
    assert page.dashed == page.tags.count("svg") == 7


def test_several_runs_share_a_page(train, tmp_path, monkeypatch):
    drawn = []
    runs = [train("sft", max_steps=2, seed=seed) for seed in (5, 6)]
    monkeypatch.setattr("isotrain.runs.report.charts.draw", lambda c, **_: drawn.append(c))
    monkeypatch.chdir(tmp_path)
    assert invoke("report", *[run.folder for run in runs]).exit_code == 0
    assert [[y for _, y in curve.points] for curve in drawn[0]] == [r.column("loss") for r in runs]
    assert '<tr class="differs"><th>seed</th>' in (tmp_path / "report.html").read_text()
    assert invoke("report", tmp_path).exit_code == 2
    assert invoke("report", runs[0].folder, "--output", runs[0].folder / "run.json").exit_code == 2


def test_the_scores_of_classes_are_scikit_learns_for_the_exported_step(train, tiny):
    data = tiny.data("classification", 23, seed=2)
    run = train("classification", epochs=3, eval_data=data, best_metric="loss", workers=2)
    step, confusions = read_confusions(Folder.at(run), run.result.exported_step)
    assert step == run.result.exported_step
    answers, scores = isotrain.predict(run, data), sorted(confusions.scores())
    truth, found = ([row[name] for row in answers] for name in ("label", "prediction"))
    expected = precision_recall_fscore_support(truth, found, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [getattr(score, name) for score in scores] == pytest.approx(values.tolist())


def test_tensorboard_gets_each_step_once_across_a_resume(train, tmp_path):
    options = {"max_steps": 6, "save_steps": 3, "eval_fraction": 0.2, "eval_steps": 2}
    options |= {"report_to": "tensorboard", "output_dir": tmp_path / "run"}
    rewind(train("classification", **options), 3)
    run = train("classification", workers=2, **options)
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for tag, name in [("train/loss", "loss"), ("eval/accuracy", "eval_accuracy")]:
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(run.column(name))
    assert [event.step for event in events.Scalars("train/grad_norm")] == run.steps


def test_a_killed_run_is_said_to_have_died(train):
    run = rewind(train("classification", max_steps=2, save_steps=1), 1)
    assert invoke("report", run.folder).exit_code == 0
    texts = Page(run.folder / "report.html").texts
    assert "died" in texts
    assert "running" not in texts


def test_many_runs_get_a_row_each_under_their_ranking(train, tmp_path):
    run, folders = train("classification", max_steps=1), []
    for seed in range(5):
        folders.append(Folder.at(shutil.copytree(run.folder, tmp_path / "sweep" / f"seed={seed}")))
        record = run.record | {"recipe": run.record["recipe"] | {"seed": 1000 + seed}}
        folders[-1].write_json("run.json", record)
    ranking = Ranking([["trial"], [HOSTILE], ["lost"]], ["seed=0", "gone"], [f"Note {HOSTILE}"])
    write_report(folders, Folder.at(tmp_path / "sweep" / "report.html"), ranking)
    page = Page(tmp_path / "sweep" / "report.html")
    assert "script" not in page.tags
    assert {"sweep", HOSTILE, f"Note {HOSTILE}", "lost", "1000", "1004"} <= set(page.texts)
    assert (page.texts.count("finished"), page.texts.count("sgd")) == (5, 1)
