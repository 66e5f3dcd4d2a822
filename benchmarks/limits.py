"""Measure the memory and CPU time of input that is just under each limit in docs/limits.md.

    python benchmarks/limits.py MODEL [CASE ...]

MODEL is a causal language model with a tokenizer; its weights are not needed. Each case runs in a
new process, which reads and tokenises the data as `isotrain train --dry-run` does. Linux only.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

CHARACTERS = 63_000_000
SENTENCE = "the card has not arrived yet and I would like to know why it takes so long"
SHORT = [{"text": "a card", "label": "yes"}, {"text": "not yet", "label": "no"}]


def prose(characters):
    paragraph = " ".join(random.Random(0).choices(SENTENCE.split(), k=20_000))
    return (paragraph * (characters // len(paragraph) + 1))[:characters]


def wide(columns, rows):
    values = [f"{number / 7:.3f}" for number in range(columns + rows)]
    names = [f"c{number}" for number in range(columns - 2)]
    return [SHORT[n % 2] | dict(zip(names, values[n:], strict=False)) for n in range(rows)]


def tagged(words):
    return [{"tokens": ["card"] * words, "tags": ["B-x", "O"] * (words // 2)}]


CASES = {
    "text.jsonl": lambda: [*SHORT, {"text": prose(CHARACTERS), "label": "no"}],
    "text.csv": lambda: [*SHORT * 3, {"text": prose(CHARACTERS), "label": "no"}],
    "no-spaces.jsonl": lambda: [*SHORT, {"text": "日本語の猫" * (CHARACTERS // 5), "label": "no"}],
    "pair.jsonl": lambda: [
        row | {"text_pair": prose(CHARACTERS if n else 9)} for n, row in enumerate(SHORT)
    ],
    "document.jsonl": lambda: [{"text": prose(CHARACTERS)}],
    "chat.jsonl": lambda: [{"prompt": "why", "completion": prose(CHARACTERS)}],
    "words.jsonl": lambda: tagged(1_000_000),
    "labels.jsonl": lambda: [{"text": "a card", "label": f"l{n // 2}"} for n in range(200_000)],
    **{f"wide.{kind}": lambda: wide(5000, 2000) for kind in ("csv", "jsonl", "parquet")},
    "wide.xlsx": lambda: wide(5000, 200),
    "widest.csv": lambda: wide(20_000, 500),
}


def write(path):
    rows = CASES[path.name]()
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    else:
        method = {".csv": "to_csv", ".parquet": "to_parquet", ".xlsx": "to_excel"}[path.suffix]
        getattr(pd.DataFrame(rows), method)(path, index=False)


def mebibytes(field):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) // 1024


def measure(model, path):
    import isotrain

    isotrain.dry_run(model=model, train_data=SHORT, quiet=True)  # Imports the libraries.
    before, started = mebibytes("VmRSS"), time.process_time()
    isotrain.dry_run(model=model, train_data=path, quiet=True)
    seconds, extra = time.process_time() - started, mebibytes("VmHWM") - before
    size = path.stat().st_size / 2**20
    print(f"{path.name}: {size:,.0f} MiB of data, {extra:,} MiB more memory, {seconds:.0f} s")


def main(model, *cases):
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, case))
            settings = {"ISOTRAIN_CACHE": folder, "TOKENIZERS_PARALLELISM": "false"}
            command = [sys.executable, __file__, "--measure", model, path]
            subprocess.run(command, env=os.environ | settings, check=False)


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        measure(sys.argv[2], Path(sys.argv[3]))
    else:
        main(*sys.argv[1:])
