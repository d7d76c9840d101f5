"""A pytest plugin: a property test gets the same examples in every run, unless it is fuzzed."""

import os

from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "fuzz",
    settings.get_profile("seeded"),
    derandomize=False,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 2000)),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Hypothesis also takes literals from the modules that are loaded, and those depend on which
    # tests a process happened to get before. It has no setting for this.
    if config.getoption("--hypothesis-profile") != "fuzz":
        assert providers.is_local_module_file
        providers.is_local_module_file = lambda path: False
