import io
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from isotrain.data.pixels import UnusableImageError, as_seen, decode
from isotrain.data.readers.purpose import Purpose
from isotrain.data.readers.splits import HELD_OUT
from isotrain.data.sources import open_table
from isotrain.data.views import Roles
from isotrain.errors import InputError

FOR_IMAGES = Purpose(lambda: False, images=lambda: True)
PREDICTING = Purpose(lambda: False, images=lambda: True, predicting=True)


def saved(image, kind="PNG", **settings):
    stream = io.BytesIO()
    image.save(stream, kind, **settings)
    return stream.getvalue()


def write(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(saved(Image.new("L", (4, 4), number)))
    return folder


def rows_of(table):
    return next(table.batches(100)).columns


@pytest.mark.parametrize(
    ("image", "kind", "settings", "colour"),
    [
        (Image.new("L", (8, 8), 90), "PNG", {}, (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "BMP", {}, (255, 255, 255)),
        (Image.new("P", (8, 8), (10, 200, 30)), "GIF", {}, (10, 200, 30)),
        (Image.new("P", (8, 8), (10, 200, 30)), "PNG", {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 255, 128)), "PNG", {}, (127, 127, 255)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("I;16", (8, 8), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("I;16B", (8, 8), 100 * 257), "TIFF", {}, (100, 100, 100)),
        (Image.new("RGB", (8, 8), (1, 2, 3)), "WEBP", {"lossless": True}, (1, 2, 3)),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(image, kind, settings, colour):
    assert decode(saved(image, kind, **settings), "here").getcolors() == [(64, colour)]


def test_floats_are_stretched_over_the_whole_range():
    image = Image.fromarray(np.array([[-1, 0.5, 4]], np.float32))
    assert np.asarray(as_seen(image, "here"))[0, :, 0].tolist() == [0, 76, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("least_side", [None, 8])
def test_the_orientation_is_applied_once(kind, least_side):
    upright, exif = Image.new("RGB", (64, 128)), Image.Exif()
    upright.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6
    data = saved(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)
    blocks = decode(data, "here", least_side).convert("L").resize((2, 4), Image.Resampling.BOX)
    assert np.flatnonzero(np.asarray(blocks) > 128).tolist() == [0]


def test_a_decompression_bomb_is_refused_from_its_header():
    data = bytearray(saved(Image.new("1", (8, 8))))
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match=r"bomb\.png is too large.*Shrink"):
        decode(bytes(data), "bomb.png")


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "not a JPEG"),
        (saved(Image.new("RGB", (8, 8)), "EPS"), "not a JPEG"),
        (saved(Image.linear_gradient("L"))[:-80], "damaged"),
        (saved(Image.new("L", (50_000, 1))), "100 times as long"),
    ],
)
def test_an_unusable_image_says_why(data, problem):
    with pytest.raises(UnusableImageError, match=problem):
        decode(data, "here")


def test_folders_mark_splits_and_classes_but_file_names_do_not(tmp_path):
    write(tmp_path, "train/bus/test.JPG", "train/train/1.png", "train/x.png", "test/bus/train.png")
    table = open_table(tmp_path, purpose=FOR_IMAGES)
    assert rows_of(table)["label"] == ["bus", "train"]
    assert "skipped 1 file: 'train/x.png'" in table.notes[0]
    held_out = rows_of(open_table(tmp_path, split=HELD_OUT, purpose=FOR_IMAGES))
    assert held_out == {"image": [f"{tmp_path}/test/bus/train.png"], "label": ["bus"]}


def test_a_test_folder_without_classes_can_be_predicted(tmp_path):
    write(tmp_path, "train/a/1.png", "train/b/1.png", *(f"test/{n}.png" for n in range(5)))
    assert rows_of(open_table(tmp_path, purpose=FOR_IMAGES))["label"] == ["a", "b"]
    rows = rows_of(open_table(tmp_path, split=HELD_OUT, purpose=PREDICTING))
    assert rows == {"image": [f"{tmp_path}/test/{n}.png" for n in range(5)]}


def test_images_beside_text_are_not_the_data_of_a_text_model(tmp_path):
    write(tmp_path, "a/1.png", "b/2.png", "b/3.png")
    (tmp_path / "story.txt").write_text("Once upon a time.\n")
    assert open_table(tmp_path).columns == ["text"]
    assert open_table(tmp_path, purpose=FOR_IMAGES).columns == ["image", "label"]


def test_a_path_is_relative_to_the_file_that_has_its_row(tmp_path):
    write(tmp_path, "one/x.png", "two/x.png")
    for folder in ("one", "two"):
        (tmp_path / folder / "rows.csv").write_text("photo,label\nx.png,a\n")
    table = Roles(open_table(f"{tmp_path}/*/rows.csv"), {"image": "photo"})
    assert [p.decode("here").getpixel((0, 0))[0] for p in rows_of(table)["image"]] == [0, 1]


def test_a_picture_takes_its_bytes_to_a_host_that_lacks_the_file(tmp_path):
    files = open_table(write(tmp_path, "0.png", "1.png"), purpose=PREDICTING)
    table = Roles(files, {"image": "image"})
    sent = pickle.dumps(rows_of(table)["image"][1])
    (tmp_path / "1.png").unlink()
    assert pickle.loads(sent).decode("here").getpixel((0, 0)) == (1, 1, 1)
