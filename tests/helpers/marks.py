"""These helpers put some of a test's cases in the slow suite."""

import pytest


def slow(*values):
    """Returns one case of a parametrized test, which only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def spawned(*values):
    """Returns a slow case whose processes start as in a user's run."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.spawns])


# The test runs with forked processes, and in the slow suite again with spawned ones.
also_spawned = pytest.mark.parametrize(
    "process_start", ["forked", spawned("spawned")], indirect=True
)
