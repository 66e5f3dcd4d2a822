"""Under torchrun each host reads its own files. A command is refused unless they are the same."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

import isotrain
from tests.support.hosts import Hosts
from tests.support.runs import Run, flags
from tests.support.tiny import make_rows, write_rows
from tests.workers.hosts.launching import Torchrun, with_own_copies

pytestmark = pytest.mark.slow


def lay_out_files(folder, trained, *, second):
    """Both hosts get files with the same names, and the second's differ."""
    model = folder / "model"
    for name in ("reweighted", "retokenised", "reconfigured", f"same-{1 + second}"):
        shutil.copytree(model, folder / name)
    for name in ("trained", "trained-reweighted", *["trained-first-only"] * (not second)):
        shutil.copytree(trained, folder / name)
    rows = make_rows("classification", 37)
    (folder / "one").write_text("1")
    (folder / "number").write_text(str(1 + second))
    (folder / "same.jsonl").write_text("".join(json.dumps(r) + "\n" * (1 + second) for r in rows))
    if not second:
        write_rows(folder / "relabelled.jsonl", rows)
        write_rows(folder / "first-only.jsonl", rows)
        return
    write_rows(folder / "relabelled.jsonl", [*rows[:-1], rows[-1] | {"label": "top"}])
    for name in ("reweighted", "trained-reweighted"):
        weights = load_file(folder / name / "model.safetensors")
        next(values for key, values in weights.items() if "word_embeddings" in key)[7, 0] += 1
        save_file(weights, folder / name / "model.safetensors", {"format": "pt"})
    # No row has a full stop, so the tokens are the same.
    tokenizer = folder / "retokenised" / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('".":', '"!":'))
    config = json.loads((model / "config.json").read_text()) | {"layer_norm_eps": 0.5}
    (folder / "reconfigured" / "config.json").write_text(json.dumps(config))
    package = folder / "packages" / "numpy-2.99.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: numpy\nVersion: 2.99.0\n")


@pytest.fixture(scope="module")
def seen(tiny, settings, alone, tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    with Hosts(2) as hosts:
        recipe = with_own_copies(tiny.recipe("classification", 0.1) | settings, hosts)
        for second, host in enumerate(hosts):
            lay_out_files(host.folder, alone.model, second=second)
            (host.folder / "recipe.json").write_text(json.dumps(recipe))
        torchrun = Torchrun(hosts, 2, "-m", "tests.workers.hosts.differing", runs)
        nodes = [torchrun.start(host) for host in hosts]
        assert [node.wait() for node in nodes] == [0, 0]
        outcomes = [json.loads((host.folder / "outcomes.json").read_text()) for host in hosts]
    return SimpleNamespace(outcomes=outcomes, runs=runs, names=[host.name for host in hosts])


@pytest.mark.parametrize(
    ("case", "difference"),
    [
        ("data", "the training data"),
        ("evaluation data", "the evaluation data"),
        ("weights", "the model's weights"),
        ("tokenizer", "the tokenizer"),
        ("config", "the config's layer_norm_eps"),
        ("recipe", "--seed"),
        ("layout", "--save-steps"),
        ("library", "numpy"),
        ("own data", "train_data"),
        ("own model", "the start of bias"),
        ("own loss", "the code of loss"),
        ("launch, library", "numpy"),
        ("predict, weights", "the model's weights"),
        ("evaluate, data", "the data"),
    ],
)
def test_every_host_names_what_differs_and_nothing_is_trained(seen, case, difference):
    for outcomes in seen.outcomes:
        assert outcomes[case].startswith("InputError: The workers don't hold the same things:")
        assert re.findall(r"^  (.+?): ", outcomes[case], re.MULTILINE) == [difference]
        for name, other in zip(seen.names, seen.outcomes, strict=True):
            assert f" on {name} (worker {other['rank']})" in outcomes[case]
    assert Run(seen.runs / case).steps == []


@pytest.mark.parametrize("case", ["missing file", "predict, missing model"])
def test_every_host_names_the_one_that_lacks_a_file(seen, case):
    for outcomes in seen.outcomes:
        assert outcomes[case].startswith(f"InputError: On {seen.names[1]}: ")
        assert "first-only" in outcomes[case]


def test_hosts_with_the_same_content_under_other_paths_train_the_one_worker_model(seen, alone):
    assert Run(seen.runs / "train").model_bytes == alone.model_bytes
    assert [(each["own"], each["launch"]) for each in seen.outcomes] == [(1, 3)] * 2


def test_hosts_predict_and_evaluate_as_one_worker_does(seen, alone, tiny):
    leader = min(seen.outcomes, key=lambda outcomes: outcomes["rank"])
    expected = isotrain.predict(alone.model, data=[{"text": f"w{n}"} for n in range(9)])
    assert leader["predict"] == [pytest.approx(row, abs=1e-5) for row in expected]
    scores = isotrain.evaluate(alone.model, data=tiny.data("classification"))
    assert leader["evaluate"] == pytest.approx(scores, abs=1e-5)


@pytest.mark.full
def test_a_host_that_fails_before_it_can_meet_the_others_is_not_waited_for(options):
    with Hosts(2) as hosts:
        (hosts[0].folder / "recipe.yaml").write_text("cluster_timeout: 5\n")
        torchrun = Torchrun(hosts, 2, "-m", "isotrain", "train", "recipe.yaml", *flags(options))
        first, second = map(torchrun.start, hosts)
        assert (first.wait(), second.wait()) == (1, 1)
        assert "did not start within 5 s" in first.output
        assert "recipe.yaml" in second.output
