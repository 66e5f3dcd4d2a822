"""Underscores in flags, and completion in the shell."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.shell_completion import ShellComplete

from isotrain.cli.main import COMMANDS, program


def parsed(line):
    name, *words = shlex.split(line)
    with program.make_context("isotrain", [name]) as parent:
        return program.get_command(parent, name).make_context(name, words, parent).params


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_of_every_command_takes_underscores(name):
    command = program.get_command(click.Context(program), name)
    needed = " x" * sum(isinstance(its, click.Argument) and its.required for its in command.params)
    options = [its for its in command.params if isinstance(its, click.Option)]
    words = [its.opts[0][2:] + ("" if its.is_flag else "=1") for its in options]
    dashes = parsed(f"{name} {' '.join(f'--{word}' for word in words)}{needed}")
    underscores = " ".join(f"--{word.replace('-', '_')}" for word in words)
    assert parsed(f"{name} {underscores}{needed}") == dashes
    assert all(dashes[its.name] for its in options)


def test_values_and_a_scripts_arguments_keep_their_underscores():
    given = parsed("predict my_run --text --not_a=flag --text_column=a_b --max_length 5")
    assert [given[n] for n in ("model", "text", "text_column")] == ["my_run", "--not_a=flag", "a_b"]
    assert parsed("train -- --my_file.yaml")["config"] == "--my_file.yaml"
    audited = parsed("audit my_script.py --batch_size=4 --work_ers 2")
    assert audited["arguments"] == ("--batch_size=4", "--work_ers", "2")


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--no_gradient_checkpointing", False),
        ("--gradient_checkpointing True", True),
        ("--gradient_checkpointing false", False),
        ("--gradient-checkpointing=False", False),
        ("--no-gradient-checkpointing false", True),
    ],
)
def test_a_switch_may_be_followed_by_true_or_false(words, value):
    given = parsed(f"train {words} c.yaml")
    assert (given["gradient_checkpointing"], given["config"]) == (value, "c.yaml")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pre", ["prepare", "predict"]),
        ("train --lora-r", ["--lora-rank"]),
        ("train --lr 1 --strategy z", ["zero1", "zero2", "zero3"]),
        ("train --report-to w", ["wandb"]),
        ("train --epochs ", []),
        ("train --train-data ", ["file"]),
        ("train ", ["file"]),
        ("compare a ", ["file"]),
        ("evaluate run --config ", ["file"]),
    ],
)
def test_completion_offers_commands_flags_choices_and_files(line, expected):
    *words, incomplete = line.split(" ")
    items = ShellComplete(program, {}, "isotrain", "").get_completions(words, incomplete)
    assert [item.value if item.type == "plain" else item.type for item in items] == expected


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_without_a_heavy_import():
    script = """
        eval "$(_ISOTRAIN_COMPLETE=bash_source isotrain)"
        export PYTHONPROFILEIMPORTTIME=1
        COMP_WORDS=(isotrain train --strategy f) COMP_CWORD=3
        _isotrain_completion isotrain
        echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.stdout == "fsdp\n"
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "transformers", "numpy", "ray", "pyarrow"}
