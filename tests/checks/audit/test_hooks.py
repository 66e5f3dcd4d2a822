"""What can be checked of the audit's hooks without running a script."""

import sys
from importlib import import_module
from pkgutil import iter_modules, resolve_name

import torch
from torch.utils.data import DataLoader

from isotrain.checks.audit import hooks
from isotrain.checks.audit.hooks import launching, patching


def test_the_launchers_that_are_patched_by_name_exist():
    assert resolve_name(f"{launching._OWN_RAY_NODE}:PrivateNode")
    assert resolve_name(f"{launching._OWN_TORCHRUN}:TorchrunLauncher")


def test_importing_the_hooks_patches_nothing():
    for module in iter_modules(hooks.__path__, f"{hooks.__name__}."):
        import_module(module.name)
    patched = [torch.nn.Module.__call__, torch.autograd.backward, torch.save, DataLoader.__iter__]
    assert patching.__file__ not in [function.__code__.co_filename for function in patched]
    assert not any(isinstance(finder, patching._Finder) for finder in sys.meta_path)
