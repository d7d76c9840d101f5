"""The engine process, as `tokenmill serve` starts it."""

import contextlib

from tokenmill_config import ConfigError, from_json, replace
from tokenmill_config.logs import configure_logging
from tokenmill_engine.changed_files import wait_for_files
from tokenmill_engine.executors.gpu_claim import claim_gpus
from tokenmill_engine.frontend_socket import FrontendSocket
from tokenmill_engine.shutdown import exit_on_signals
from tokenmill_engine.startup import run_engine
from tokenmill_hub.model_identity import ModelChanged, ResolvedModel
from tokenmill_protocol.process import Launch, run_child
from tokenmill_protocol.socket_files import UnusableFolder, remove_folder_at_exit


def _serve(launch: Launch) -> None:
    config = from_json(launch.config)
    engines = config.fleet.data_parallel_size
    several = engines > 1
    configure_logging(config.log, f"engine {launch.rank}" if several else "engine")
    exit_on_signals()
    with (
        contextlib.closing(
            FrontendSocket(launch.address, None, config.fleet.peer_timeout)
        ) as frontend_socket,
        claim_gpus(config) if several else contextlib.nullcontext(False) as on_gpu,
    ):
        if several and not on_gpu and config.parallel.distributed_executor_backend != "ray":
            share = config.cache.gpu_memory_utilization / engines
            config = replace(config, cache={"gpu_memory_utilization": share})
        model = ResolvedModel.from_json(launch.model)
        while True:
            model = wait_for_files(model, frontend_socket, config.fleet.shutdown_timeout)
            with contextlib.suppress(ModelChanged):  # They changed while the workers loaded.
                return run_engine(
                    config, frontend_socket, model, f"{launch.address}-workers", launch.pulse
                )


def _remove_sockets(launch: Launch) -> None:
    """The launcher made a private folder for them, and was killed before it could remove it."""
    remove_folder_at_exit(launch.address)


if __name__ == "__main__":
    run_child(_serve, explained=(ConfigError, UnusableFolder), on_orphaned=_remove_sockets)
