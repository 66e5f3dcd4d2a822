"""The permission to run a model's own code. It is no part of the recipe, and is never stored."""

from isotrain.config.options import Options, option


class Trust(Options):
    """Model"""

    trust_remote_code: bool = option(
        False, "Run the Python code that comes with a model or tokenizer. Read that code first."
    )
