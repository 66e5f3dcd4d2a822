"""What the rows are wanted for, which settles how a doubtful file or folder is read."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from isotrain.data.spool import Spool


@dataclass(frozen=True)
class Purpose:
    """A folder of text files is a corpus to a language model, and classes to a classifier."""

    running_text: Callable[[], bool] = lambda: True
    """Whether the task learns from plain text. It is a function because it may fetch the model."""
    text_will_do: Callable[[], bool] = lambda: False
    """Whether a run that looks for labels first can learn from plain text if it finds none."""
    images: Callable[[], bool] = lambda: False
    """Whether the model reads images, so that they are the data in a folder with other files."""
    predicting: bool = False
    classes: Collection[str] = ()
    """The labels of the model that predicts."""
    may_tag: bool = True
    """False if the model gives no tag to each word, so that lines of two words are no CoNLL."""
    split_option: str = "--train-split"
    """The option that selects another split, for messages."""
    has_options: bool = True
    """False for a user's own code, which has no option to override a guess about a .txt file."""
    spool: Spool | None = None
    """Holds the bytes that have been fetched. Without one, each pass reads the files again."""
    one_pass: bool = False
    """Whether a large file may be opened by its head. The caller handles `MisjudgedError`."""

    def needs_labels(self) -> bool:
        """Whether plain text would be of no use, because it has no labels or answers."""
        return not self.predicting and not self.running_text()
