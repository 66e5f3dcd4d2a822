"""Check that the working tree gives the same results as an earlier commit, on this machine.

    .venv/bin/python scripts/same_results.py COMMIT

The tests compare layouts within one commit, so they can't see a change that affects every layout
alike. This script trains tiny models with both versions, with dropout on, and compares weights,
logs, recipes and predictions exactly. It also resumes the earlier commit's checkpoints.
The earlier commit's results are kept in runs/same-results, so a second call is quicker.
"""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TASKS = ["classification", "regression", "token-classification", "causal-lm", "sft"]
RESUMED_AFTER = 4


def recipes() -> dict[str, dict[str, Any]]:
    import torch

    from tests.support.tiny import Tiny
    from tests.workloads.custom import cases

    def shuffling_collate(rows: list[Any]) -> Any:
        return cases.pad([row.roll(random.randrange(5)) for row in rows])

    Path("../inputs").mkdir(exist_ok=True)
    tiny = Tiny(Path("../inputs"))
    common = {"optimizer": None, "max_grad_norm": None, "warmup_steps": None, "exact": True}
    common |= {"max_steps": 8, "save_steps": RESUMED_AFTER}
    tasks = {task: tiny.recipe(task, 0.3) | common | {"eval_fraction": 0.2} for task in TASKS}
    custom = common | {
        "model": lambda: cases.Tagger(0.3),
        "train_data": cases.Masked(13),
        "eval_data": cases.Masked(7),
        "collate": shuffling_collate,
        "loss": cases.tagging_loss,
        "global_batch_size": 5,
        "threads_per_worker": 1,
    }
    sharded = {"exact": False, "strategy": "fsdp", "workers": 2, "min_micro_batches": 3}
    unset = dict.fromkeys(["learning_rate", "global_batch_size", "micro_batch_tokens"])
    return tasks | {
        "lora": tasks["sft"] | {"lora_rank": 2, "lora_dropout": 0.2},
        "defaults": tasks["classification"] | unset | {"class_weights": "balanced"},
        "joined": tasks["classification"] | {"exact": False, "best_metric": "eval_accuracy"},
        "from-scratch": tasks["causal-lm"] | {"from_scratch": True, "precision": "bf16"},
        "fsdp": tasks["sft"] | sharded,
        "custom": custom,
        "custom-by-length": custom | {"row_length": len, "micro_batch_tokens": 50},
        "custom-optimizer": custom | {"optimizer": torch.optim.RMSprop, "dataloader_workers": 1},
        "custom-fsdp": custom | sharded,
    }


def describe_run(run: Path) -> dict[str, Any]:
    record = json.loads((run / "run.json").read_text())
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    files = sorted([*run.glob("model/*"), *run.glob("adapter/*.safetensors"), *run.glob("conf*/*")])
    files = [file for file in files if file.name != "README.md"]  # The card's wording is no result.
    kept = ("recipe", "fingerprint", "fingerprints", "total_steps", "exported_step")
    return {name: record[name] for name in kept} | {
        "defaulted": sorted(record["defaulted"]),
        # Older commits don't log tokens_seen, which follows from the steps' tokens.
        "log": [line | {"seconds": None, "tokens_seen": None} for line in lines],
        "files": {
            str(file.relative_to(run)): hashlib.sha256(file.read_bytes()).hexdigest()
            for file in files
        },
    }


def train_everything(earlier: Path | None) -> dict[str, Any]:
    import isotrain

    results = {}
    for name, options in recipes().items():
        isotrain.train(**options, output_dir=name, quiet=True)
        results[name] = describe_run(Path(name))
        if name in TASKS:
            results[name]["scores"] = isotrain.evaluate(name, options["train_data"], quiet=True)
            results[name]["answers"] = isotrain.predict(name, options["train_data"], quiet=True)
        if "workers" not in options:
            # As a crash would have left the run. The later commit resumes the earlier one's.
            run = Path(shutil.copytree((earlier or Path()) / name, f"{name}-resumed"))
            shutil.rmtree(run / "model")
            shutil.rmtree(run / "checkpoints/step-8")
            record = json.loads((run / "run.json").read_text())
            (run / "run.json").write_text(json.dumps(record | {"status": "running"}))
            isotrain.train(**options, output_dir=run, quiet=True)
            results[run.name] = describe_run(run)
    return results


def run_adapters(earlier: Path | None) -> dict[str, Any]:
    from tests.integrations import cases, test_accelerate, test_lightning, test_transformers

    job, saved = cases.Job(noisy=True), earlier or Path()
    fits = {
        "accelerate": lambda: test_accelerate.fit(job, save_at=4),
        "trainer": lambda: test_transformers.fit(job, save_strategy="steps", save_steps=4),
        "lightning": lambda: test_lightning.fit(job, "ddp", saves=True),
        "accelerate-resumed": lambda: test_accelerate.fit(job, resume=True),
        "trainer-resumed": lambda: test_transformers.fit(job, str(saved / "out/checkpoint-4")),
        "lightning-resumed": lambda: test_lightning.fit(job, "ddp", saved / "saved/step=4.ckpt"),
    }
    results = {}
    for name, fit in fits.items():
        if name == "accelerate-resumed" and earlier:
            shutil.copytree(earlier / "state", "state", dirs_exist_ok=True)
        outcome = cases.launch(fit).value
        weights = hashlib.sha256(outcome["weights"].numpy().tobytes()).hexdigest()
        results[name] = {key: outcome[key] for key in ("losses", "eval_loss")} | {"sha256": weights}
    return results


def results_of(source: Path, folder: Path, *earlier: Path) -> dict[str, Any]:
    """Run this script again in `folder`, with the isotrain that is in `source`."""
    if not (folder / "results.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        variables = {"PYTHONPATH": f"{source}{os.pathsep}{ROOT}", "HF_HUB_OFFLINE": "1"}
        variables["ISOTRAIN_CACHE"] = str(folder / "cache")
        command = [sys.executable, __file__, "--record", *map(str, earlier)]
        subprocess.run(
            command, cwd=folder, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL
        )
    return json.loads((folder / "results.json").read_text())


def compare_with(commit: str) -> int:
    work = ROOT / "runs/same-results" / commit
    work.mkdir(parents=True, exist_ok=True)
    source = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    subprocess.run(["tar", "-xC", work], input=source, check=True)
    before = results_of(work / "src", work / "before")
    shutil.rmtree(work / "now", ignore_errors=True)
    now = results_of(ROOT / "src", work / "now", work / "before")
    for name, parts in before.items():
        changed = [part for part in parts if json.dumps(parts[part]) != json.dumps(now[name][part])]
        weights = parts.get("sha256") or parts["files"]["model/model.safetensors"]
        print(f"{name:30} {weights[:16]} {'DIFFERS: ' + ', '.join(changed) if changed else 'same'}")
    return int(json.dumps(before) != json.dumps(now))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--record", *folders]:
            earlier = Path(folders[0]) if folders else None
            found = train_everything(earlier) | run_adapters(earlier)
            Path("results.json").write_text(json.dumps(found, indent=1, sort_keys=True))
        case [commit]:
            sys.exit(compare_with(commit))
        case _:
            sys.exit(__doc__)
