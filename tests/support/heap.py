"""Keep the garbage collector away from the million objects that the libraries' imports create.

Every run ends with `gc.collect()`, and walking those objects takes longer than a tiny run does.
"""

import gc
import sys

_modules_at_last_freeze = 0


def freeze_new_imports():
    """Call between tests or jobs, never during one: a frozen object's cycles are never freed."""
    global _modules_at_last_freeze
    if len(sys.modules) > _modules_at_last_freeze + 50:
        _modules_at_last_freeze = len(sys.modules)
        gc.collect()
        gc.freeze()
