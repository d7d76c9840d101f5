"""tokenmill's engine: the scheduler, the cache manager and the executors."""

from tokenmill_engine.executors.executor import (
    Executor,
    MultiprocExecutor,
    Worker,
    start_local_worker,
)
from tokenmill_protocol.process import Launch

__all__ = ["Executor", "Launch", "MultiprocExecutor", "Worker", "start_local_worker"]
