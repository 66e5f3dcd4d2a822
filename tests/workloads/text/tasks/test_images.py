import csv
import io
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

import isotrain
from isotrain.errors import InputError
from isotrain.models.source import Source
from isotrain.workloads.text.images.framing import load_framer
from tests.support.photographs import CLASSES, photograph, write_classes, write_model
from tests.support.promise import assert_one_model_through_a_kill
from tests.support.runs import Run, assert_same_run, flags, invoke, largest_difference, rewind

RECIPE = {
    "optimizer": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler": "constant",
    "max_grad_norm": 0,
    "global_batch_size": 7,
    "max_steps": 3,
    "seed": 5,
    "threads_per_worker": 1,
    "device": "cpu",
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_classes(folder / "data" / "train")
    write_classes(folder / "data" / "test", each=2, first=10)
    for family in ("vit", "resnet"):
        write_model(folder / family, family)
    write_model(folder / "dropping", dropout=0.2)
    return folder


@pytest.fixture
def options(shared):
    return RECIPE | {"model": shared / "vit", "train_data": shared / "data" / "train"}


@pytest.fixture
def fit(options, tmp_path, pooled_workers):
    def fit(name="run", **changes):
        return Run(tmp_path / name, isotrain.train(**options | changes, output_dir=tmp_path / name))

    return fit


def files_in(folder):
    return sorted(folder.glob("*/*.png"))


def stock_probabilities(folder, images, model=None):
    model = model or AutoModelForImageClassification.from_pretrained(folder)
    inputs = AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    with torch.no_grad():
        return model.eval()(**inputs).logits.softmax(-1)


def assert_stock_predictions(folder, rows, images, model=None):
    names = transformers.AutoConfig.from_pretrained(folder).id2label
    scores, numbers = stock_probabilities(folder, images, model).max(-1)
    assert [row["prediction"] for row in rows] == [names[n] for n in numbers.tolist()]
    assert [row["score"] for row in rows] == pytest.approx(scores.tolist(), abs=1e-5)


def varied(image, seed, augmentation):
    if augmentation == "none":
        return image
    area, stretch, left, top, coin = np.random.default_rng(seed).random(5)
    area, stretch = (1 + area) / 2, (4 / 3) ** (2 * stretch - 1)
    width = min(image.width, math.ceil(image.width * (area * stretch) ** 0.5))
    height = min(image.height, math.ceil(image.height * (area / stretch) ** 0.5))
    left, top = int(left * (image.width - width + 1)), int(top * (image.height - height + 1))
    image = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(image) if augmentation == "crop-flip" and coin < 0.5 else image


@pytest.mark.parametrize(
    ("family", "augmentation", "layout"),
    [
        ("vit", "crop-flip", {"workers": 2, "micro_batch_tokens": 64}),
        ("vit", "none", {}),
        ("resnet", "crop", {"min_micro_batches": 1}),
    ],
)
def test_the_weights_are_those_of_a_plain_loop(fit, shared, family, augmentation, layout):
    run = fit(model=shared / family, global_batch_size=12, augmentation=augmentation, **layout)

    model = AutoModelForImageClassification.from_pretrained(shared / family).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    processor = AutoImageProcessor.from_pretrained(shared / family)
    optimizer, paths = torch.optim.SGD(model.parameters(), 0.05), files_in(shared / "data/train")
    labels = torch.tensor([CLASSES.index(path.parent.name) for path in paths])
    for epoch in range(3):
        images = [varied(Image.open(p), (5, epoch, n), augmentation) for n, p in enumerate(paths)]
        optimizer.zero_grad()
        model(**processor(images, return_tensors="pt"), labels=labels).loss.backward()
        optimizer.step()

    trained = AutoModelForImageClassification.from_pretrained(run.model).state_dict()
    assert largest_difference(trained, before) > 0.01
    assert largest_difference(trained, model.state_dict()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("model", ["dropping", pytest.param("resnet", marks=pytest.mark.full)])
def test_one_model_on_any_workers_through_a_kill(
    options, shared, tmp_path, monkeypatch, pooled_workers, model
):
    # Two images at least in each of BatchNorm's passes.
    changes = {"model": shared / model, "global_batch_size": 7 if model == "dropping" else 12}
    changes["eval_data"] = shared / "data" / "test"
    assert_one_model_through_a_kill(options | changes, tmp_path, monkeypatch)


@pytest.mark.full
@pytest.mark.parametrize("model", ["dropping", "resnet"])
@pytest.mark.parametrize("strategy", ["fsdp", "zero1", "zero2", "zero3"])
def test_every_strategy_gives_the_same_model(fit, shared, strategy, model):
    recipe = {"model": shared / model, "global_batch_size": 12}
    assert_same_run(fit("sharded", **recipe, workers=2, strategy=strategy), fit(**recipe))


@pytest.mark.parametrize("model", ["dropping", "resnet"])
@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.full)])
def test_an_exact_run_has_the_same_bytes_on_two_workers(fit, shared, model, strategy):
    recipe = {"model": shared / model, "global_batch_size": 12, "exact": True}
    two = fit("two", **recipe, workers=2, strategy=strategy)
    assert two.model_bytes == fit(**recipe).model_bytes


@pytest.mark.parametrize(
    ("family", "labels"),
    [("resnet", list("abcdefg")), ("dinov2", None)],
    ids=["relabelled", "bare"],
)
def test_the_export_gives_stock_classes_the_same_results(fit, shared, tmp_path, family, labels):
    model, data = write_model(tmp_path / "base", family, labels), shared / "data"
    run = fit(model=model, train_data=data, eval_split="test", global_batch_size=12)
    assert run.record["recipe"]["task"] == "image-classification"
    assert transformers.AutoConfig.from_pretrained(run.model).id2label == dict(enumerate(CLASSES))

    images = [Image.open(path) for path in files_in(data / "test")]
    assert_stock_predictions(run.model, isotrain.predict(model=run, data=data), images)
    stock, truth = stock_probabilities(run.model, images), torch.arange(3).repeat_interleave(2)
    metrics = isotrain.evaluate(model=run, data=data / "test")
    assert metrics["accuracy"] == pytest.approx(float((stock.argmax(-1) == truth).float().mean()))
    assert metrics["loss"] == pytest.approx(float(-stock[range(6), truth].log().mean()), abs=1e-5)
    assert run.column("eval_loss")[-1] == pytest.approx(metrics["loss"], abs=1e-5)
    halves = isotrain.evaluate(model=run, data=data / "test", precision="bf16")
    assert halves["loss"] == pytest.approx(metrics["loss"], abs=0.05)


@pytest.mark.parametrize(("matching", "kept"), [(1, False), (2, True)])
def test_a_head_whose_names_match_by_chance_starts_anew(shared, tmp_path, matching, kept):
    model = write_model(tmp_path / "base", "vit", [*CLASSES[:matching], *"abcdef"])
    said = isotrain.dry_run(model=model, train_data=shared / "data")
    assert ("keeps its weights" in said, "starts from random weights" in said) == (kept, not kept)


def test_a_frozen_batch_norm_trains_in_bf16(fit, shared):
    recipe = {"model": shared / "resnet", "global_batch_size": 12, "freeze": ["embedder"]}
    halves = fit("halves", **recipe, precision="bf16")
    assert halves.column("loss") == pytest.approx(fit(**recipe).column("loss"), abs=0.05)


@pytest.mark.full
def test_stochastic_depth_gives_one_model_on_any_workers(fit, tmp_path):
    model = write_model(
        tmp_path / "base", "convnext", drop_path_rate=0.5, layer_scale_init_value=1.0
    )
    assert_same_run(fit("two", model=model, workers=2), fit(model=model))


@pytest.mark.full
def test_lora_adapts_the_image_half_of_clip(fit, shared, tmp_path):
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=size, vision_config=size | {"image_size": 16, "patch_size": 4}
    )
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    shutil.copy(shared / "vit" / "preprocessor_config.json", tmp_path / "clip")
    run, paths = fit(model=tmp_path / "clip", lora_rank=2), files_in(shared / "data" / "test")
    rows = isotrain.predict(model=run, data=paths)
    assert_stock_predictions(run.model, rows, list(map(Image.open, paths)))


def test_a_lora_adapter_on_its_base_predicts_as_the_run_does(fit, shared):
    run = fit(lora_rank=2, learning_rate=0.5)
    paths = files_in(shared / "data" / "test")
    images, rows = list(map(Image.open, paths)), isotrain.predict(model=run, data=paths)
    base = AutoModelForImageClassification.from_pretrained(shared / "vit")
    adapted = PeftModel.from_pretrained(base, run.folder / "adapter")
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)
    assert_stock_predictions(run.model, rows, images)
    assert_stock_predictions(run.model, rows, images, adapted)


def test_a_model_of_one_channel_gets_grey_images(fit, shared, tmp_path):
    run = fit(model=write_model(tmp_path / "grey", num_channels=1))
    paths = files_in(shared / "data" / "test")
    images = [Image.open(path).convert("L") for path in paths]
    assert_stock_predictions(run.model, isotrain.predict(model=run, data=paths), images)


@pytest.mark.slow
def test_every_form_of_the_data_gives_the_same_model(fit, options, tmp_path):
    import datasets

    paths = files_in(shutil.copytree(options["train_data"], tmp_path / "set" / "pictures"))
    labels = [path.parent.name for path in paths]
    lines = [f"pictures/{p.parent.name}/{p.name},{p.parent.name}\n" for p in paths]
    (tmp_path / "set" / "train.csv").write_text("snap,kind\n" + "".join(lines))
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)}
    dataset = datasets.Dataset.from_dict(
        {"image": [{"bytes": p.read_bytes(), "path": p.name} for p in paths], "label": labels},
        datasets.Features(features),
    )
    dataset.to_parquet(tmp_path / "rows.parquet")
    forms = {
        "paths": tmp_path / "set",
        "parquet": tmp_path / "rows.parquet",
        "dataset": dataset,
        "bytes": [{"image": p.read_bytes(), "label": p.parent.name} for p in paths],
        "objects": [{"image": Image.open(p), "label": p.parent.name} for p in paths],
    }
    expected = fit().model_bytes
    assert [n for n, data in forms.items() if fit(n, train_data=data).model_bytes != expected] == []


def test_predict_takes_a_folder_a_pattern_a_file_or_images(shared):
    folder = shared / "data" / "test" / "red"
    paths, model = sorted(folder.iterdir()), shared / "vit"
    images = list(map(Image.open, paths))
    for data in (folder, f"{folder}/*.png", list(map(str, paths))):
        rows = isotrain.predict(model=model, data=data)
        assert [next(iter(row.values())) for row in rows] == list(map(str, paths))
        assert_stock_predictions(model, rows, images)
    assert_stock_predictions(model, isotrain.predict(model=model, data=paths[1]), images[1:])
    assert_stock_predictions(model, isotrain.predict(model=model, data=images), images)


def with_broken_files(source, folder):
    shutil.copytree(source, folder)
    whole = io.BytesIO()
    photograph("red", 0).resize((200, 200)).save(whole, "JPEG")
    for name in ("cut-1.jpg", "cut-2.jpg"):
        (folder / "red" / name).write_bytes(whole.getvalue()[:-900])
    for name in ("green/page.png", "red/Thumbs.db", ".DS_Store", "blue/._0.png"):
        (folder / name).write_text("<html>Not found</html>")
    return folder


def test_training_skips_broken_files_and_names_the_first(fit, options, tmp_path):
    data = with_broken_files(options["train_data"], tmp_path / "data")
    given = options | {"train_data": data, "output_dir": tmp_path / "broken"}
    said = " ".join(invoke("train", *flags(given)).output.split())
    assert (
        f"2 rows skipped for having a damaged or incomplete image (first: {data}/red/cut-1.jpg)"
    ) in said
    assert "1 row skipped for having a file that is not a JPEG" in said
    assert "Thumbs" not in said
    assert "DS_Store" not in said
    assert Run(tmp_path / "broken").model_bytes == fit().model_bytes


def test_replay_names_each_rows_file(fit, options, tmp_path):
    data = with_broken_files(options["train_data"], tmp_path / "data")
    run = fit(train_data=data, global_batch_size=12, save_steps=2)
    replayed = json.loads(invoke("replay", run.folder, "--step", 3, "--json").stdout)
    assert replayed["matches"]
    places = [row["place"] for row in sorted(replayed["rows"], key=lambda row: row["example"])]
    assert places == [str(data / p.parent.name / p.name) for p in files_in(options["train_data"])]


@pytest.mark.parametrize("workers", [1, 2])
def test_predict_keeps_the_row_of_a_broken_file(options, tmp_path, pooled_workers, workers):
    data, output = with_broken_files(options["train_data"], tmp_path / "data"), tmp_path / "out.csv"
    words = ["predict", options["model"], "--data", data, "--output", output, "--workers", workers]
    said = " ".join(invoke(*words).output.split())
    assert "2 rows left without a prediction for having a damaged or incomplete image" in said
    with output.open() as stream:
        rows = list(csv.DictReader(stream))
    empty = [row["image"] for row in rows if not (row["prediction"] or row["score"])]
    assert empty == [f"{data}/{n}" for n in ("green/page.png", "red/cut-1.jpg", "red/cut-2.jpg")]
    rows = [row | {"score": float(row["score"])} for row in rows if row["score"]]
    assert_stock_predictions(
        options["model"], rows, list(map(Image.open, files_in(options["train_data"])))
    )
    (alone,) = isotrain.predict(model=options["model"], data=data / "red" / "cut-1.jpg")
    assert alone["prediction"] is None


def test_a_photograph_taken_sideways_is_predicted_as_the_upright_one(options, tmp_path):
    upright, exif = photograph("red", 0), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    rows = isotrain.predict(model=options["model"], data=tmp_path / "turned.png")
    assert_stock_predictions(options["model"], rows, [upright])


@pytest.mark.parametrize("source", ["folder", "table"])
def test_a_changed_image_is_noticed_on_resume(fit, options, tmp_path, source):
    data = folder = shutil.copytree(options["train_data"], tmp_path / "data")
    if source == "table":
        data = tmp_path / "rows.csv"
        lines = [f"{path},{path.parent.name}\n" for path in files_in(folder)]
        data.write_text("image,label\n" + "".join(lines))
    rewind(fit(train_data=data, save_steps=2), 2)
    photograph("red", 99).save(folder / "red" / "1.png")
    with pytest.raises(InputError, match=r"training data|train.data"):
        fit(train_data=data, save_steps=2)


def test_a_dry_run_and_a_plan_describe_the_images(options, shared, tmp_path):
    data = shutil.copytree(options["train_data"], tmp_path / "data")
    held_out = write_classes(tmp_path / "held-out", each=2, first=3)
    given = options | {"train_data": data, "eval_data": held_out, "dry_run": True}
    shown = invoke("train", *flags(given)).output
    assert "Training: 12 rows make 12 examples" in shown
    assert "Overlap: 3 evaluation rows" in shown
    assert "An image of 16 x 16 pixels -> ⟦blue⟧" in shown
    assert isotrain.plan(**options).pass_tokens == 7 * 17
    assert isotrain.plan(model=shared / "vit").pass_tokens == 32 * 17
    assert isotrain.plan(**options | {"model": shared / "resnet"}).parts["activations"] > 0


def test_mistakes_are_refused_with_their_remedy(fit, options, shared, tiny, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("image,label\na.png,x\nb.png,y\n")
    bare = shutil.copytree(shared / "vit", tmp_path / "bare")
    (bare / "preprocessor_config.json").unlink()
    urls = [{"image": f"https://example.invalid/{name}.png", "label": name} for name in "ab"]
    arrays = [{"image": np.zeros((2, 2)), "label": name} for name in "ab"]
    for changes, message in [
        ({"model": shared / "resnet", "lora_rank": 2}, "BatchNorm statistics.*--freeze"),
        ({"model": tiny.model("bert")}, "holds images, and the model doesn't read them"),
        ({"model": bare}, "Can't load an image processor.*preprocessor_config.json"),
        ({"max_length": 9}, "--max-length is for text"),
        ({"train_data": options["train_data"] / "red"}, "no labels.*one folder for each class"),
        ({"train_data": table}, f"2 rows.*doesn't exist.*line 2: {tmp_path}/a.png"),
        ({"train_data": urls}, "row 1: the image is a URL"),
        ({"train_data": arrays}, "row 1: found .* where an image is needed"),
        ({"train_data": tiny.data("classification")}, "--image-column"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(**changes)


@pytest.mark.parametrize("name", ["Bit", "DeiT", "EfficientNet", "MobileViT", "PoolFormer"])
def test_the_two_halves_of_a_processor_give_what_it_gives_whole(shared, tmp_path, name):
    shutil.copy(shared / "vit" / "config.json", tmp_path)
    processor, image = getattr(transformers, f"{name}ImageProcessorPil")(), photograph("red", 1)
    processor.save_pretrained(tmp_path)
    framer = load_framer(Source("model", tmp_path, None))
    expected = processor(image, return_tensors="pt")["pixel_values"]
    assert torch.equal(framer.finish([framer.frame(image)]), expected)


def test_a_processor_that_leaves_images_in_their_own_sizes_is_refused(shared, tmp_path):
    shutil.copy(shared / "vit" / "config.json", tmp_path)
    transformers.BitImageProcessorPil(do_center_crop=False).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="doesn't bring all images to one size"):
        load_framer(Source("model", tmp_path, None))
