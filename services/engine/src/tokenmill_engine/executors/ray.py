"""Workers on the machines of a Ray cluster: one actor for each rank, in one placement group.

Ray only places the workers and reports their end. Steps travel over ZeroMQ, as they do locally.
"""

import contextlib
import logging
import os
import signal
import socket
from typing import Any, NamedTuple
from unittest import mock

import ray
from ray._private import node, ray_constants, services
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenmill_config import Config, ConfigError
from tokenmill_engine.executors.executor import Executor, Worker, start_local_worker
from tokenmill_protocol.process import ChildFailed, ChildKilled, Launch

_log = logging.getLogger(__name__)

_QUIET_WAIT_SECONDS = 5.0


class _Location(NamedTuple):
    """Where Ray put an actor."""

    ip: str
    node: str
    gpus: list[str]


class _Host:
    """The actor. Its worker is a child process, which ends when the actor does."""

    def location(self) -> _Location:
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        return _Location(_node_ip(), ray.get_runtime_context().get_node_id(), gpus)

    def run(self, launch: Launch, gpus: list[str], folder: str) -> Exception:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        with contextlib.suppress(OSError):  # Settings may hold relative paths.
            os.chdir(folder)
        return start_local_worker(launch).failure()


class _RemoteWorker:
    def __init__(self, name: str, actor: Any, outcome: "ray.ObjectRef[Exception]") -> None:
        self._name = name
        self._actor = actor
        self._ended, running = socket.socketpair()
        self._outcome = outcome.future()
        self._outcome.add_done_callback(lambda _: running.close())

    def fileno(self) -> int:
        return self._ended.fileno()

    def failure(self) -> Exception:
        try:
            failure: Exception = self._outcome.result()
        except ray.exceptions.RayActorError as error:
            return ChildKilled(f"The {self._name} was lost with its Ray actor. {error}")
        except RayError as error:
            return ChildFailed(f"Ray could not run the {self._name}. {error}")
        return failure

    def stop(self) -> None:
        ray.kill(self._actor)
        self._ended.close()


class RayExecutor(Executor):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        with contextlib.ExitStack() as stack:
            # Ray gives back the group and the actors when their owner leaves, or dies.
            stack.callback(ray.shutdown)
            self._own_cluster = _connect(config)
            self._ranks = _start_actors(_reserve(config, self._own_cluster))
            stack.pop_all()

    def start_worker(self, launch: Launch) -> Worker:
        location, actor = self._ranks[launch.rank]
        # As under `mp`, a worker sees its neighbours' GPUs too, which NCCL reaches directly.
        gpus = [gpu for other, _ in self._ranks if other.ip == location.ip for gpu in other.gpus]
        outcome = actor.run.remote(launch, gpus, os.getcwd())  # noqa: PTH109
        return _RemoteWorker(f"worker of rank {launch.rank} on {location.ip}", actor, outcome)

    def engine_host(self) -> str | None:
        return None if self._own_cluster else _node_ip()

    def close(self) -> None:
        ray.shutdown()


def _node_ip() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def _connect(config: Config) -> bool:
    """Join the cluster of `RAY_ADDRESS` or `ray start`, or else start one and return True."""
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        address = services.get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
    except ConnectionError:
        raise ConfigError(
            "RAY_ADDRESS is auto, but no Ray cluster runs on this machine. Run `ray start` first, "
            "or unset RAY_ADDRESS to have a private cluster started."
        ) from None
    own = address in (None, "local")
    # Under `uv run`, Ray would upload the working directory and build it again for every actor.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        if own:
            _start_cluster(config)
        else:
            ray.init(address, logging_level=logging.WARNING)
    except ConfigError:  # A ValueError too.
        raise
    except Exception as error:  # A node that does not start in time raises nothing narrower.
        raise ConfigError(
            f"Cannot use the Ray cluster at {address or 'this machine'}: {error}. "
            "Check RAY_ADDRESS, and that `ray status` works here."
        ) from None
    signal.signal(signal.SIGTERM, on_terminate)  # Ray puts in its own.
    return own


def _start_cluster(config: Config) -> None:
    if config.fleet.data_parallel_size > 1:
        raise ConfigError(
            "With --data-parallel-size, the engines need one Ray cluster to share. "
            "Run `ray start --head` first, or use --distributed-executor-backend mp."
        )
    # Ray has no public switch for these. It would listen on the network, where whoever connects
    # can run code, and even with reporting off its API server asks cloud metadata services.
    if not (
        hasattr(ray_constants, "ENABLE_RAY_CLUSTER") and hasattr(node.Node, "start_api_server")
    ):
        raise ConfigError(
            f"tokenmill cannot keep a private cluster of Ray {ray.__version__} off the network. "
            "Run `ray start --head` first, or use --distributed-executor-backend mp."
        )
    loopback = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ.update(loopback)
    ray_constants.ENABLE_RAY_CLUSTER = False
    with mock.patch.object(node.Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=config.parallel.world_size * (config.device.cpu_threads or 1),
            object_store_memory=ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )


def _reserve(config: Config, own_cluster: bool) -> PlacementGroup:
    size = config.parallel.world_size
    backend: str = config.device.backend
    if backend == "cuda" or (backend == "auto" and ray.cluster_resources().get("GPU")):
        kind, each, strategy = "GPU", 1, "PACK"
    else:
        # Ranks on one machine would share the memory bandwidth that limits them.
        kind, each, strategy = "CPU", config.device.cpu_threads or 1, "SPREAD"
    group: PlacementGroup = ray.util.placement_group([{kind: each}] * size, strategy)

    def shortage() -> str:
        free, total = ray.available_resources().get(kind, 0), ray.cluster_resources().get(kind, 0)
        return (
            f"{size} workers need {each} {kind} each, "
            f"but the Ray cluster has {free:g} free of {total:g}."
        )

    patience = config.parallel.placement_timeout
    if own_cluster and ray.cluster_resources().get(kind, 0) < size * each:
        patience = 0  # No other node will join.
    if group.wait(min(patience, _QUIET_WAIT_SECONDS)):
        return group
    if patience > _QUIET_WAIT_SECONDS:
        _log.warning("%s Waiting up to %g s for more.", shortage(), patience)
        if group.wait(patience - _QUIET_WAIT_SECONDS):
            return group
    raise ConfigError(
        f"{shortage()} Add nodes, lower --tensor-parallel-size or --pipeline-parallel-size, "
        "or raise --placement-timeout."
    )


def _start_actors(group: PlacementGroup) -> list[tuple[_Location, Any]]:
    """Return the actors by rank, machine by machine, so that a stage spans few machines."""
    host: Any = ray.remote(_Host)
    actors = [
        host.options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote()
        for index, bundle in enumerate(group.bundle_specs)
    ]
    try:
        locations: list[_Location] = ray.get([actor.location.remote() for actor in actors])
    except RayError as error:
        raise ConfigError(
            f"Ray could not start an actor. Every node needs this release of tokenmill. {error}"
        ) from None
    return sorted(zip(locations, actors, strict=True), key=lambda rank: rank[0])
