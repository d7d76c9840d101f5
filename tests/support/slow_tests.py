"""A pytest plugin that leaves out the tests marked `slow`, unless the command line asks for them.

It asks for them with `--with-slow`, by naming their file, or by selecting tests with `-m` or `-k`.
"""

import pytest

_LEFT_OUT = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--with-slow", action="store_true", help="Also run the tests marked slow.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(session, config, items):
    if config.option.with_slow or config.option.markexpr or config.option.keyword:
        return
    kept, left_out = [], []
    for item in items:
        is_left_out = item.get_closest_marker("slow") and not session.isinitpath(item.path)
        (left_out if is_left_out else kept).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=left_out)
    config.stash[_LEFT_OUT] = len(left_out)
    if hasattr(config, "workeroutput"):
        config.workeroutput["slow_tests_left_out"] = len(left_out)


def pytest_testnodedown(node):
    """Under xdist only the workers collect tests. One that crashed has no output."""
    if count := getattr(node, "workeroutput", {}).get("slow_tests_left_out"):
        node.config.stash[_LEFT_OUT] = count


def pytest_terminal_summary(terminalreporter, config):
    if count := config.stash.get(_LEFT_OUT, 0):
        terminalreporter.write_line(
            f"Slow tests left out: {count}. Add `-m slow` to run only those, "
            "or `--with-slow` to run all.",
            yellow=True,
        )
