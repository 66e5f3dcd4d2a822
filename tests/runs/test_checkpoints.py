import hashlib
import json
import tracemalloc

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from isotrain import InputError
from isotrain.runs import s3, slice_files, slices
from isotrain.runs.checkpoints import Checkpoints, DamagedCheckpointError, EvaluationState, digest
from isotrain.runs.state import Slice
from isotrain.runs.storage import Folder
from tests.support import llama_8b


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


@pytest.mark.parametrize("workers", [1, 8, 64])
def test_an_8b_checkpoint_is_four_files_a_worker_within_the_limits_of_s3(tmp_path, workers):
    config = AutoConfig.from_pretrained(llama_8b.write_config(tmp_path / "model"))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    share = [
        Slice(name, part, tuple(weights.shape), 0, weights.flatten().chunk(workers)[0])
        for name, weights in model.named_parameters()
        for part in ("weight", "exp_avg", "exp_avg_sq")
    ]
    sizes = [sum(s.values.nbytes for s in file) for file in slice_files.split_into_files(share)]
    assert (len(sizes), sum(sizes)) == (4, 12 * llama_8b.WEIGHTS // workers)
    assert {s3.part_bytes(size) for size in sizes} == {16 << 20}
    assert max(sizes) / s3.part_bytes(max(sizes)) < 10_000
    # safetensors refuses a header of 100 MB.
    assert max(sizes) / slice_files.CHUNK_BYTES * slice_files.CHECKSUM_DIGITS < 10**6


def test_the_largest_file_that_s3_takes_has_few_enough_parts():
    largest = 5 * 2**40
    assert largest / 10_000 <= s3.part_bytes(largest) <= 5 * 2**30


def test_a_save_holds_no_file_in_memory(checkpoints):
    pieces = [Slice(str(n), "weight", (1 << 22,), 0, torch.ones(1 << 22)) for n in range(4)]
    tracemalloc.start()
    save(checkpoints, 1, pieces)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


def test_damage_to_any_byte_of_a_file_is_found(checkpoints, monkeypatch):
    monkeypatch.setattr(slice_files, "CHUNK_BYTES", 8)
    checkpoint = save(checkpoints, 1, [Slice("a", "weight", (5,), 0, torch.rand(5))])
    (path,) = checkpoint.folder.local_path.glob("*.safetensors")
    content = path.read_bytes()
    flipped = [content[:n] + bytes([byte ^ 1]) + content[n + 1 :] for n, byte in enumerate(content)]
    for damaged in (*flipped, content[:-1], content + b" "):
        path.write_bytes(damaged)
        with pytest.raises(DamagedCheckpointError, match=path.name):
            slices.SliceReader(checkpoint).read("a", "weight", 0, 5)


def test_a_failed_save_spares_an_earlier_checkpoint_of_the_same_step(checkpoints):
    checkpoint = save(checkpoints, 1, [Slice("a", "weight", (1,), 0, torch.ones(1))])
    checkpoint.folder.write("another.safetensors", b"")
    checkpoints.abandon(1)
    assert set(checkpoint.folder.names()) == {"manifest.json", *checkpoint.files}


def test_a_later_format_is_not_taken_for_damage_or_pruned(checkpoints):
    """Every release checks a manifest's checksum in this way before it looks at the format."""
    folder = save(checkpoints, 1).folder
    manifest = json.loads(folder.read("manifest.json"))
    checksum = manifest.pop("sha256")
    assert checksum == hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    manifest["format_version"] += 1
    folder.write_json("manifest.json", manifest | {"sha256": digest(manifest)})
    save(checkpoints, 2)
    with pytest.raises(InputError, match="Upgrade isotrain"):
        checkpoints.prune(2, keep=2)
    assert checkpoints.complete_steps() == [1, 2]
