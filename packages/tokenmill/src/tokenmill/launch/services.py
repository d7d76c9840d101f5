"""Starting the services side by side, and stopping them together."""

import contextlib
import select
import signal
from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.launch.supervisor import Supervisor
from tokenmill_config import Config, replace, to_json
from tokenmill_hub.model_identity import ResolvedModel, resolve_model
from tokenmill_protocol.process import Child, Launch
from tokenmill_protocol.socket_files import socket_folder

# For the frontend to exit in, after its streams have had their time.
_EXIT_SECONDS = 5.0


@dataclass(frozen=True)
class LocalEngine:
    config: Config
    """With the model and the tokenizer as local folders."""
    addresses: list[str]
    """One for each of `--data-parallel-size` engines, which may still be loading."""
    supervisor: Supervisor
    """Restarts them. If it has to give up, `supervisor.failure()` says why."""


@contextlib.contextmanager
def start_engine(config: Config, model: ResolvedModel | None = None) -> Iterator[LocalEngine]:
    """Keep engines running with their workers, all on one model: by default, `config`'s now."""
    # A worker on another machine sees other stamps, so it needs the digests from the start.
    local = config.parallel.distributed_executor_backend in ("mp", "uni")
    model = model or resolve_model(config, defer_hashing=local)
    config = _sharing_cores(model.applied_to(config))
    with socket_folder() as folder:
        ranks = range(config.fleet.data_parallel_size)
        addresses = [f"ipc://{folder}/{rank}" for rank in ranks]
        supervisor = Supervisor(config, model, addresses)
        try:
            yield LocalEngine(config, addresses, supervisor)
        finally:
            supervisor.stop()


def serve(config: Config) -> None:
    """Serve until SIGTERM or Ctrl-C. A second one does not wait for streams to finish."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), start_engine(config) as engine:
        launch = Launch(to_json(engine.config), "\n".join(engine.addresses))
        frontend = Child("frontend", "tokenmill_frontend", launch)
        grace = 0.0
        try:
            engine.supervisor.identify_model()
            services: list[Supervisor | Child] = [engine.supervisor, frontend]
            ended, _, _ = select.select(services, [], [])
            raise ended[0].failure()
        except KeyboardInterrupt:
            grace = config.fleet.shutdown_timeout + _EXIT_SECONDS
        finally:
            frontend.stop(grace)


def _sharing_cores(config: Config) -> Config:
    engines, parallel = config.fleet.data_parallel_size, config.parallel
    if engines == 1 or config.device.cpu_threads or parallel.distributed_executor_backend == "ray":
        return config
    from tokenmill_worker.host import usable_cores  # Its imports would add to every start.

    threads = max(usable_cores() // (engines * parallel.world_size), 1)
    return replace(config, device={"cpu_threads": threads})
