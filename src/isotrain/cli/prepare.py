"""The prepare command."""

import shlex
from typing import Any

import click

from isotrain import api
from isotrain.cli.flags import command
from isotrain.config.options import flag
from isotrain.config.preparing import FOR_TRAINING, PrepareOptions, load_prepare_options
from isotrain.credentials import public
from isotrain.errors import counted
from isotrain.progress.formatting import printable


@command(PrepareOptions, positional=FOR_TRAINING.keys())
@click.argument("config", required=False, metavar="[CONFIG.yaml]")
def prepare(config: str | None, **options: Any) -> None:
    """Tokenise text into a corpus to train on. Run the same command again to resume.

    The config file may be that of a training run. A flag overrides the file.
    """
    result = api.prepare(config, **options)
    size = (
        f"{counted(result.tokens, 'token')} from {counted(result.documents, 'document')} in "
        f"{counted(result.shards, 'shard')}"
    )
    first = f"Prepared {size}." if result.prepared else f"This corpus was ready already: {size}."
    print(printable(f"{first} Next:\n  {_next_command(load_prepare_options(config, options))}"))


# These are accepted only to be refused with advice.
prepare.params += [click.Option([flag(name)], hidden=True) for name in FOR_TRAINING]


def _next_command(options: PrepareOptions) -> str:
    given = {
        "model": options.model or "MODEL",
        "revision": options.model and options.revision,
        "tokenizer": options.tokenizer,
        "add_tokens": ",".join(options.add_tokens or ()),
        "train_data": options.output,
        "output_dir": "RUN",
    }
    flags = (f"{flag(name)} {shlex.quote(public(value))}" for name, value in given.items() if value)
    trust = ["--trust-remote-code"] * options.trust_remote_code
    return " ".join(["isotrain train", *flags, *trust])
