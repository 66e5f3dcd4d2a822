import json

import pytest
import safetensors.torch
import torch

from isotrain.runs import slice_files, slices
from isotrain.runs.checkpoints import Checkpoints, DamagedCheckpointError, EvaluationState, digest
from isotrain.runs.state import Slice
from isotrain.runs.storage import Folder


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(Folder.at(tmp_path), "recipe")


def save(checkpoints, step, pieces=(), best=None):
    files = slice_files.write_slices(checkpoints.folder_of(step), pieces)
    checkpoints.commit(step, EvaluationState(best_step=best), files, {})
    return checkpoints.open(step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_any_range_is_read_back_however_it_was_written(checkpoints, monkeypatch, dtype):
    monkeypatch.setattr(slice_files, "_SMALLEST_FILE_BYTES", 2)
    monkeypatch.setattr(slice_files, "CHUNK_BYTES", 12)
    monkeypatch.setattr(slices, "READ_BYTES", 24)
    whole = (torch.arange(21) % 5).to(dtype)
    pieces = [Slice("a.b", "weight", (3, 7), i, whole[i:j]) for i, j in [(0, 2), (2, 2), (2, 21)]]
    checkpoint = save(checkpoints, 1, pieces)
    reader = slices.SliceReader(checkpoint)
    assert reader.shapes == {"a.b": (3, 7)}
    for start in range(22):
        for stop in range(start, 22):
            assert torch.equal(reader.read("a.b", "weight", start, stop), whole[start:stop])
    assert all(safetensors.torch.load(checkpoint.folder.read(name)) for name in checkpoint.files)


def test_safetensors_reads_a_file_of_mixed_types_and_names(checkpoints):
    tensors = {f"größe.{t}": torch.arange(3).to(t) for t in slice_files.DTYPES.values()}
    pieces = [Slice(name, "weight", (3,), 0, values) for name, values in reversed(tensors.items())]
    checkpoint = save(checkpoints, 1, pieces)
    (file,) = checkpoint.files
    stored = safetensors.torch.load_file(checkpoint.folder.local_path / file)
    torch.testing.assert_close(stored, {f"{name}/weight/0": t for name, t in tensors.items()})


def test_a_gap_between_slices_is_not_filled_with_anything(checkpoints):
    reader = slices.SliceReader(
        save(checkpoints, 1, [Slice("a", "weight", (4,), 0, torch.ones(3))])
    )
    with pytest.raises(DamagedCheckpointError, match="incomplete"):
        reader.read("a", "weight", 0, 4)


def test_retention_keeps_the_latest_whole_ones_and_the_best(checkpoints):
    for step in (1, 2, 3, 4, 5, 6):
        save(checkpoints, step, best=min(step, 2))
    checkpoints.folder_of(5).remove("manifest.json")
    checkpoints.damaged_steps.add(4)
    checkpoints.prune(6, keep=2)
    assert checkpoints.steps() == [2, 3, 6]


def test_a_manifest_cannot_point_outside_its_folder(checkpoints):
    folder = save(checkpoints, 1).folder
    manifest = json.loads(folder.read("manifest.json"))
    del manifest["sha256"]
    manifest["files"] = {"../other.safetensors": {"bytes": 1, "sha256": ""}}
    folder.write_json("manifest.json", manifest | {"sha256": digest(manifest)})
    with pytest.raises(DamagedCheckpointError, match="outside the folder"):
        checkpoints.open(1)


def test_a_checkpoint_copied_from_another_run_is_not_used(checkpoints):
    save(checkpoints, 1)
    with pytest.raises(DamagedCheckpointError, match="different recipe"):
        Checkpoints(checkpoints.folder, "another").open(1)
