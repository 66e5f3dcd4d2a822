"""llama.cpp's converter and server give isotrain's answers. They need a real tokenizer."""

import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.pages import ROOT
from tests.support.runs import PROGRAM, wait_until

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        not (SOURCE and shutil.which("llama-server")),
        reason="needs llama-server, sentencepiece, and llama.cpp's source in $LLAMA_CPP_SOURCE",
    ),
]


def test_the_server_answers_as_predict_does(tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)

    data = ROOT / "examples/data"
    recipe = "--model HuggingFaceTB/SmolLM2-135M-Instruct --task sft --lora-rank 8 --max-steps 4"
    recipe += " --prompt-column text --completion-column label --global-batch-size 8"
    run(
        *PROGRAM, "train", *recipe.split(), "--train-data", data / "tickets.csv", "--output-dir=run"
    )
    asked = ["--data", data / "feature_requests.csv", "--max-new-tokens=16"]
    run(*PROGRAM, "predict", "run", *asked, "--output=answers.jsonl")
    converter = Path(SOURCE) / "convert_hf_to_gguf.py"
    run(sys.executable, converter, "run/model", "--outtype=f32", "--outfile=model.gguf")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready():
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
            return True

    def answer(text):
        body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 16}
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        with opener.open(url, json.dumps(body).encode()) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    rows = [*map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())]
    command = ["llama-server", "--model", "model.gguf", "--offline", "--port", str(port)]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            wait_until(is_ready, server)
            answers = [answer(row["text"]) for row in rows]
        finally:
            server.kill()
    assert answers == [row["prediction"] for row in rows]
    assert len(set(answers)) > 1
