"""The options of the calls that run a user's own code, which have no flags."""

from isotrain.config.commands import Display
from isotrain.config.layout import Placement
from isotrain.config.options import PathText, option


class LaunchOptions(Display, Placement):
    output_dir: PathText | None = option(None, "Folder or URL for checkpoints, history and logs.")
    max_failures: int = option(0, "Start again this many times when a worker is lost.", ge=0)
    keep_checkpoints: int | None = option(None, "Newest checkpoints to keep. Default: all.", ge=1)
