"""Which parametrised cases are slow, and the order in which the test files start."""

# These files take minutes each. If one started last, the other core would wait for it.
LONGEST_FIRST = [
    "tests/examples/test_lightning_strategies.py",
    "tests/workers/hosts/",
    "tests/commands/test_on_ray.py",
    "tests/workers/ray/test_cluster.py",
    "tests/checks/audit/test_faults.py",
    "tests/user_loop/test_scripts.py",
    "tests/cli/test_processes.py",
    "tests/docs/",
    "tests/commands/sweep/",
    "tests/examples/",
    "tests/integrations/",
    "tests/commands/",
    "tests/checks/",
    "tests/test_contributing.py",
    "tests/workers/",
    "tests/workloads/custom/",
    "tests/strategies/",
]


def start_position(item):
    matches = (n for n, path in enumerate(LONGEST_FIRST) if item.nodeid.startswith(path))
    return next(matches, len(LONGEST_FIRST))


def has_slow_layout(item):
    """Whether the test's parameters ask for DeepSpeed, or for three or more workers.

    They may do so directly or in a dict of options, such as `{"workers": 3}`.
    """
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return any(
        options.get("strategy") in ("zero1", "zero2", "zero3") or options.get("workers") in (3, 4)
        for options in (parameters, *parameters.values())
        if isinstance(options, dict)
    )
