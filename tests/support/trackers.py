"""Read back what each tracker stored, from its files and without its client."""

import json
import sqlite3
import struct
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

_BLOCK_BYTES, _FILE_HEADER_BYTES, _CHUNK_HEADER = 32768, 7, struct.Struct("<IHB")
_FULL, _LAST = 1, 4


@dataclass
class Stored:
    """A tracker's run. `metrics` has each name's (step, value) pairs, with any repeats."""

    id: str = ""
    name: str = ""
    project: str = ""
    state: object = None
    parameters: dict = field(default_factory=dict)
    final: dict = field(default_factory=dict)
    metrics: dict = field(default_factory=lambda: defaultdict(list))

    def steps(self, name="train/loss"):
        return [step for step, _ in self.metrics[name]]

    def assert_matches(self, run):
        for name, column in [("train/loss", "loss"), ("eval/loss", "eval_loss")]:
            assert self.steps(name) == [line["step"] for line in run.lines if column in line]
            values = [value for _, value in self.metrics[name]]
            assert values == pytest.approx(run.column(column), abs=1e-5)
        assert self.steps("train/grad_norm") == run.steps


def in_tensorboard(run):
    events, stored = EventAccumulator(str(run.folder / "tensorboard")).Reload(), Stored()
    for tag in events.Tags()["scalars"]:
        stored.metrics[tag] = [(event.step, event.value) for event in events.Scalars(tag)]
    return stored


def in_mlflow(database, experiment):
    """The runs of an experiment in a SQLite store, oldest first."""
    with closing(sqlite3.connect(database, timeout=60)) as store:
        query = """select run_uuid, runs.name, experiments.name, status from runs
            join experiments using (experiment_id) where experiments.name = ? order by start_time"""
        runs = [Stored(*row) for row in store.execute(query, [experiment])]
        for run in runs:
            query = "select key, value from params where run_uuid = ?"
            run.parameters = dict(store.execute(query, [run.id]))
            query = "select key, step, value from metrics where run_uuid = ? order by step"
            for name, step, value in store.execute(query, [run.id]):
                run.metrics[name].append((step, value))
    return runs


def in_wandb(folder):
    """The offline runs under `folder`, oldest first."""
    return [_offline_run(path) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


def _offline_run(path):
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    stored = Stored()
    for record in map(Record.FromString, _leveldb_records(path.read_bytes())):
        match record.WhichOneof("record_type"):
            case "run":
                run = record.run
                stored.id, stored.name, stored.project = run.run_id, run.display_name, run.project
                stored.parameters |= values(run.config.update)
            case "history":
                for name, value in (row := values(record.history.item)).items():
                    stored.metrics[name].append((row["_step"], value))
            case "summary":
                stored.final |= values(record.summary.update)
            case "exit":
                stored.state = record.exit.exit_code
    return stored


def _leveldb_records(content):
    at, record = _FILE_HEADER_BYTES, b""
    while at + _CHUNK_HEADER.size <= len(content):
        if (left := _BLOCK_BYTES - at % _BLOCK_BYTES) < _CHUNK_HEADER.size:
            at += left
            continue
        _, size, kind = _CHUNK_HEADER.unpack_from(content, at)
        at += _CHUNK_HEADER.size + size
        record += content[at - size : at]
        if kind in (_FULL, _LAST):
            yield record
            record = b""
