import subprocess
import sys

# A new process, because the tests' own has imported torch and frozen its objects.
PROGRAM = """
import gc, sys, types, weakref
from isotrain.system.imports import importing, imports_frozen

class Model:
    def __init__(self):
        self.hook = self

def import_a_library(name):
    with importing():
        assert not gc.isenabled()
        sys.modules.update({f"{name}.{n}": types.ModuleType(name) for n in range(100)})
    assert gc.isenabled()

def is_freed(held):
    reference = weakref.ref(held.pop())
    gc.collect()
    return reference() is None

held = [Model()]
with imports_frozen():
    import_a_library("first")
    assert not any(each is sys.modules["first.0"] for each in gc.get_objects())
    assert is_freed([Model()])
assert is_freed(held)

sys.modules["torch"] = types.ModuleType("torch")
held = [Model()]
with imports_frozen():
    import_a_library("second")
    assert is_freed(held)
"""


def test_imports_escape_the_collector_and_the_programs_own_objects_are_still_freed():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
