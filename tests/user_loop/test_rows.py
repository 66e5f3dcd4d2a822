import pickle

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from isotrain.data.indexed import IndexedRows, write_rows
from isotrain.user_loop.base import shard, stacked
from isotrain.workers import sharing


@given(st.integers(0, 60), st.integers(1, 8), st.integers(1, 5))
def test_every_row_is_in_one_batch_and_workers_get_as_many_batches(rows, batch_size, workers):
    shares = [list(shard(rows, batch_size, rank, workers)) for rank in range(workers)]
    batches = [batch for share in shares for batch in share]
    assert sorted(row for batch in batches for row in batch) == list(range(rows))
    assert len({len(share) for share in shares}) == 1
    assert all(len(batch) <= batch_size for batch in batches)
    if batch_size > 1 and rows >= 2 * workers:
        assert all(batches)


def test_an_empty_batch_keeps_its_columns_and_shapes():
    batch = stacked([{"x": np.ones(3), "text": "a"}], torch.device("cpu"), "rows", keep=0)
    assert (batch["x"].shape, batch["text"]) == ((0, 3), [])


def test_a_row_of_a_tensor_is_stored_without_the_other_rows(tmp_path):
    whole = torch.arange(50_000).view(50, 1000).bfloat16()
    write_rows(torch.utils.data.TensorDataset(whole, torch.arange(50)), tmp_path, "rows")
    rows = pickle.loads(pickle.dumps(IndexedRows(tmp_path)))
    assert torch.equal(torch.stack([values for values, _ in rows]), whole)
    assert rows[-1][1].tolist() == 49
    assert (tmp_path / "rows").stat().st_size < 2 * whole.nbytes


def test_a_file_is_copied_from_the_leader_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_CHUNK_BYTES", 4)
    (tmp_path / "source").write_bytes(b"eleven byte")
    sharing._copy(tmp_path / "source", tmp_path / "copy", lambda read: read())
    assert (tmp_path / "copy").read_bytes() == b"eleven byte"
