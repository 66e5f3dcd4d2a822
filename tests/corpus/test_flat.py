import gzip
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from isotrain.corpus import flat
from isotrain.corpus.finding import is_corpus
from isotrain.data.readers.splits import HELD_OUT
from isotrain.errors import InputError
from tests.support.corpora import random_ids, read_all

IDS = random_ids(1000)
TEXT = "To be, or not to be, that is the question.\nÉtre ou ne pas être.\n" * 4


class Wide:
    """A tokenizer of some size. A token file needs no more of one."""

    eos_token_id = 0

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size


def written(path, ids=IDS, dtype=np.uint16):
    path.parent.mkdir(exist_ok=True)
    np.array(ids, dtype).tofile(path)  # As nanoGPT does.
    return path


def saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def with_header(magic, version, ids):
    return np.array([magic, version, len(ids), *[0] * 253], np.int32).tobytes() + ids.tobytes()


def test_nanogpts_folder_has_two_splits(opened, tmp_path):
    folder = written(tmp_path / "data" / "train.bin").parent
    written(folder / "val.bin", IDS[:200] + 1)
    for name in ("prepare.py", "readme.md", "meta.pkl"):
        (folder / name).write_text("Not to be read.")
    assert is_corpus(folder)
    assert read_all(opened(folder).blocks(10)) == IDS.tolist()
    for split in (HELD_OUT, "validation", "val"):
        assert read_all(opened(folder, split).blocks(10)) == (IDS[:200] + 1).tolist()
    assert len(opened(folder, "all").blocks(10)) == 120
    notes = " ".join(opened(folder).notes)
    assert "skipped 3 files" in notes
    assert "read the train split ('train.bin'), and not 'val.bin'" in notes
    assert "1,000 token ids of 16 bits, the highest of which is 89" in notes
    with pytest.raises(InputError, match="no split 'test'"):
        opened(folder, "test")
    with pytest.raises(InputError, match="has no splits"):
        opened(folder / "train.bin", "validation")
    (folder / "input.txt").write_text("A released run of this folder trained on its text.")
    assert not is_corpus(folder)


def test_files_are_joined_in_natural_order_or_as_listed(opened, tmp_path):
    parts = np.split(IDS, [33, 500])
    files = [written(tmp_path / "d" / f"part-{n}.bin", parts.pop(0)) for n in (2, 10, 11)]
    for source in (tmp_path / "d", str(tmp_path / "d/part-*"), tmp_path / "*/*.bin", files):
        assert is_corpus(source)
        assert read_all(opened(source).blocks(10)) == IDS.tolist()
    assert read_all(opened(files[::-1]).blocks(10))[:500] == IDS[500:].tolist()
    assert opened(files[2]).manifest.documents == np.sum(IDS[500:] == 0) + 1
    (tmp_path / "more.txt").write_text(TEXT)
    with pytest.raises(InputError, match=r"more.txt is listed with token files"):
        opened([*files, tmp_path / "more.txt"])


@pytest.mark.parametrize(("vocabulary", "dtype"), [(65_536, np.uint16), (65_537, np.uint32)])
def test_the_tokenizer_gives_the_width(opened, tmp_path, vocabulary, dtype):
    ids = [*random_ids(999, vocabulary), vocabulary - 1]
    file = written(tmp_path / "train.bin", ids, dtype)
    assert read_all(opened(file, tokenizer=Wide(vocabulary)).blocks(10)) == ids


@pytest.mark.parametrize(
    ("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")]
)
def test_llm_cs_header_is_left_out(opened, tmp_path, magic, version, dtype):
    content = with_header(magic, version, IDS.astype(dtype))
    for name in ("fineweb_train_000001.bin", "fineweb_train_000002.bin", "fineweb_val_000000.bin"):
        (tmp_path / name).write_bytes(content)
    assert is_corpus(tmp_path)
    assert read_all(opened(tmp_path / "*.bin").blocks(10)) == IDS.tolist() * 2
    (tmp_path / name).write_bytes(content[:-4])
    with pytest.raises(InputError, match="counts 1,000 tokens, which doesn't fit"):
        opened(tmp_path / "*.bin", HELD_OUT)


def test_a_file_is_scanned_once_until_it_changes(opened, tmp_path, monkeypatch):
    file, events = written(tmp_path / "train.bin"), []
    first = opened(file, emit=events.append).blocks(10)
    with monkeypatch.context() as patch:
        patch.setattr(flat, "read_range", None)
        assert opened(file, emit=events.append).blocks(10).summary == first.summary
    assert [event.text for event in events] == [f"Checking {file}"]
    assert read_all(first) == IDS.tolist()
    written(file, IDS[::-1])
    assert read_all(changed := opened(file).blocks(10)) == IDS[::-1].tolist()
    assert changed.summary.content_hash != first.summary.content_hash
    with pytest.raises(InputError, match="damaged or has changed"):
        read_all(first)
    with pytest.raises(InputError, match="has only 50 tokens"):
        opened(file, tokenizer=Wide(50))


BAD_FILES = {
    "empty": (b"", 100, "is empty"),
    "odd": (IDS.astype("<u2").tobytes()[:-1], 100, "no whole number of 16-bit"),
    "late id": (np.append(IDS, 100).astype("<u2").tobytes(), 100, "has the id 100"),
    "32 as 16": (IDS.astype("<u4").tobytes(), 50_257, "more than 16 bits"),
    "large 32 as 16": (random_ids(99, 200_000).astype("<u4").tobytes(), 65_536, "more than 16"),
    "64 as 32": (IDS.astype("<i8").tobytes(), 128_256, "more than 32 bits"),
    "16 as 32": (IDS.astype("<u2").tobytes(), 128_256, "read as ids of 32 bits, has the id"),
    "floats": (np.random.default_rng(0).normal(size=99).astype("<f4").tobytes(), 50_257, "the id"),
}


@pytest.mark.parametrize(("content", "size", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_misread_file_is_refused(opened, tmp_path, content, size, message):
    (file := tmp_path / "train.bin").write_bytes(content)
    assert is_corpus(file)
    with pytest.raises(InputError, match=message):
        opened(file, tokenizer=Wide(size))


def test_ids_that_use_little_of_the_vocabulary_are_remarked_on(opened, tmp_path):
    file = written(tmp_path / "train.bin")
    assert "--tokenizer" in opened(file, tokenizer=Wide(50_257)).notes[-1]
    assert "--tokenizer" not in opened(file).notes[-1]


WEIGHTS = {"weight": torch.ones(9)}
OTHER_FILES = {
    **{code: TEXT.encode(code) for code in ("utf-8", "latin-1", "utf-16")},
    "gzip": gzip.compress(TEXT.encode()),
    "torch": saved(lambda file: torch.save(WEIGHTS, file)),
    "old torch": saved(lambda f: torch.save(WEIGHTS, f, _use_new_zipfile_serialization=False)),
    "safetensors": safetensors.torch.save(WEIGHTS),
    "npy": saved(lambda file: np.save(file, IDS.astype("<u2"))),
    "pickle": pickle.dumps(IDS.tolist(), protocol=4),
}


@pytest.mark.parametrize("content", OTHER_FILES.values(), ids=OTHER_FILES)
def test_other_bin_files_are_never_tokens(opened, tmp_path, content):
    (other := tmp_path / "b.bin").write_bytes(content)
    assert not is_corpus(other)
    written(tmp_path / "a.bin")
    with pytest.raises(InputError, match=r"b.bin is .*, and not a flat file of token ids"):
        opened(tmp_path / "*.bin", tokenizer=Wide(65_536))


@pytest.mark.parametrize("beside", ["train.txt", "rows.csv", "manifest.json", "cats/1.jpg"])
def test_a_folder_with_other_data_is_no_corpus(tmp_path, beside):
    written(tmp_path / "train.bin")
    for name in (beside, "readme.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"text": "a"}')
    assert not is_corpus(tmp_path)
    assert not is_corpus(tmp_path / "**")


def test_other_sources_are_no_corpus(tmp_path):
    file = written(tmp_path / "train.bin")
    for source in (None, [], [str(file)], {"text": []}, "owner/name", tmp_path / "a.jsonl", "x*y"):
        assert not is_corpus(source)
