"""The `isotrain` program: its list of commands, and how an error becomes an exit status."""

import atexit
import gc
import os
import sys
from pkgutil import resolve_name

import click
from click.shell_completion import CompletionItem

from isotrain.credentials import redact, redacted_tracebacks
from isotrain.errors import IsotrainError

# A command is imported only when it is used, which keeps `--help` quick.
COMMANDS = {
    "train": ("isotrain.cli.commands:train", "Train a model, or resume its training."),
    "status": ("isotrain.cli.status:status", "Show how far runs are, and how to resume them."),
    "sweep": ("isotrain.cli.sweep:sweep", "Try several settings, and rank the runs."),
    "prepare": ("isotrain.cli.prepare:prepare", "Tokenise text into a corpus to train on."),
    "plan": ("isotrain.cli.plan:plan", "Say whether a run fits in memory, and what would."),
    "evaluate": ("isotrain.cli.commands:evaluate", "Score a model on labelled rows."),
    "predict": ("isotrain.cli.commands:predict", "Add a model's prediction to every row."),
    "export": ("isotrain.cli.commands:export", "Write a checkpoint as a Hugging Face model."),
    "compare": ("isotrain.cli.checks:compare", "Say whether two runs gave the same model."),
    "verify": ("isotrain.cli.checks:verify", "Check that the layout doesn't change the model."),
    "replay": ("isotrain.cli.replay:replay", "Take one step again, and list its rows by loss."),
    "audit": ("isotrain.cli.audit:audit", "Find distributed bugs in any training script."),
    "report": ("isotrain.cli.checks:report", "Chart one or more runs on an HTML page."),
    "cache": ("isotrain.cli.cache:cache", "List what the cache holds, or free it."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        from isotrain.cli.flags import Text

        command: click.Command = resolve_name(COMMANDS[cmd_name][0])
        for parameter in command.params:  # Runs, scripts and config files are all paths.
            if parameter.type is click.STRING:
                parameter.type = Text()
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """click would import every command, to read its summary."""
        names = [name for name in COMMANDS if name.startswith(incomplete)]
        items = [CompletionItem(name, help=COMMANDS[name][1]) for name in names]
        return items + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        try:
            with redacted_tracebacks():
                try:
                    return super().invoke(ctx)
                except click.UsageError as error:  # It may quote a stray argument.
                    raise click.UsageError(redact(error.format_message()), error.ctx) from None
        except IsotrainError as error:
            from isotrain.progress import is_main_process
            from isotrain.progress.formatting import printable

            # Under torchrun, print once per node, since an error may occur on only one node.
            if is_main_process() or os.environ.get("LOCAL_RANK") == "0":
                print(f"Error: {printable(str(error))}", file=sys.stderr)
            ctx.exit(error.exit_status)


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),  # Flags' names, not values.
    },
)
@click.version_option(package_name="isotrain", message="isotrain %(version)s")
def program() -> None:
    """Train Hugging Face models on any number of workers and get the same model."""


def main() -> None:
    gc.freeze()  # `importing` then freezes the libraries' objects too.
    atexit.register(gc.unfreeze)  # Or Triton would report its frozen objects as leaks.
    program(prog_name="isotrain", max_content_width=100)
