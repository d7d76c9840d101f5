"""Keeping local engines running: one that dies or freezes is started again."""

import logging
import os
import select
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill_config import Config, to_json
from tokenmill_hub.model_identity import ModelChanged, ResolvedModel
from tokenmill_protocol.process import SERVED, Child, ChildFailed, ChildKilled, Launch

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_RECHECK_SECONDS = 1.0
_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 5.0
# An engine that ran this long was not in a crash loop, even if it got no request.
_HEALTHY_UPTIME_SECONDS = 60.0


@dataclass(frozen=True)
class _EngineExit:
    failure: ChildFailed
    started: bool
    """Whether it had loaded the model."""
    was_healthy: bool
    """It served a request, ran for long, or was stopped from outside: this is no crash loop."""


class Supervisor:
    """Owns the local engine processes, with a thread that watches and restarts each.

    Every restart loads the same model. If an engine never starts, or crashes too often in a row,
    the supervisor stops them all. Like a `Child`, it reports that by `fileno` and `failure`.
    """

    def __init__(self, config: Config, model: ResolvedModel, addresses: Sequence[str]) -> None:
        self._config = config
        self._model = model
        self._serving: set[int] = set()
        self._failures: list[Exception] = []
        self._stop_reader, self._stop_writer = os.pipe()
        self._threads = [
            threading.Thread(target=self._supervise, args=slot, name="supervisor", daemon=True)
            for slot in enumerate(addresses)
        ]
        for thread in self._threads:
            thread.start()

    def fileno(self) -> int:
        """Becomes readable when an engine cannot be started, or started again."""
        return self._stop_reader

    def failure(self) -> Exception:
        return self._failures[0]

    def identify_model(self) -> ResolvedModel:
        """Hash the weights while the engines load. Restarts are held to those digests."""
        self._model = self._model.with_weights_hashed()
        return self._model

    def stop(self) -> None:
        os.write(self._stop_writer, b".")
        for thread in self._threads:
            thread.join()
        os.close(self._stop_reader)
        os.close(self._stop_writer)

    def _supervise(self, rank: int, address: str) -> None:
        try:
            self._restart_until_stopped(rank, address)
        except Exception as error:
            self._failures.append(error)
            os.write(self._stop_writer, b".")

    def _restart_until_stopped(self, rank: int, address: str) -> None:
        max_restarts, restarts, ever_started = self._config.fleet.max_engine_restarts, 0, False
        while ended := self._run_engine(rank, address):
            ever_started |= ended.started
            restarts = 0 if ended.was_healthy else restarts
            if not ever_started or not max_restarts:
                raise ended.failure
            if not ended.started and self._files_changed():
                # Another try would fail too. While other engines serve, wait for the old files.
                if not self._serving:
                    raise ended.failure
                while self._serving and self._files_changed():
                    if select.select([self], [], [], _RECHECK_SECONDS)[0]:
                        return
                continue
            if restarts == max_restarts:
                raise ChildFailed(
                    f"{ended.failure} After {max_restarts} restarts in a row "
                    "(--max-engine-restarts), the engine is given up."
                )
            _log.warning("%s Starting the engine again.", ended.failure)
            backoff = min(_FIRST_BACKOFF_SECONDS * (2**restarts - 1), _LONGEST_BACKOFF_SECONDS)
            restarts += 1
            if select.select([self], [], [], backoff)[0]:
                return

    def _files_changed(self) -> bool:
        try:
            self._model = self._model.checked()
        except ModelChanged:
            return True
        return False

    def _run_engine(self, rank: int, address: str) -> _EngineExit | None:
        """Run an engine until it exits. Return None if the supervisor was stopped first."""
        pulses, theirs = os.pipe()
        with open(pulses, "rb", buffering=0), open(theirs, "wb") as pulse_writer:  # noqa: PTH123
            os.set_blocking(pulse_writer.fileno(), False)
            config, model = to_json(self._config), self._model.to_json()
            launch = Launch(config, address, rank, pulse_fd=theirs, model=model)
            engine = Child("engine", "tokenmill_engine", launch)
            try:
                return self._watch(rank, engine, pulses)
            finally:
                self._serving.discard(rank)
                engine.stop()

    def _watch(self, rank: int, engine: Child, pulses: int) -> _EngineExit | None:
        # Longer than the frontend waits for a silent engine, since a kill cannot be undone.
        freeze_seconds = 2 * self._config.fleet.peer_timeout
        launched_at, pulse, silent_ticks = time.monotonic(), b"", 0
        while True:
            sources = [self._stop_reader, engine.fileno(), pulses]
            readable, _, _ = select.select(sources, [], [], _TICK_SECONDS)
            if self._stop_reader in readable:
                return None
            if pulses in readable:
                pulse, silent_ticks = os.read(pulses, 4096)[-1:], 0
                self._serving.add(rank)
            elif readable:
                failure = engine.failure()
                break
            elif pulse and (silent_ticks := silent_ticks + 1) * _TICK_SECONDS >= freeze_seconds:
                engine.stop(grace_seconds=0)
                failure = ChildFailed(f"The engine was frozen for {freeze_seconds:g} s.")
                break
        from_outside = isinstance(failure, ChildKilled) or engine.exited_cleanly
        lasted = time.monotonic() - launched_at > _HEALTHY_UPTIME_SECONDS
        started = bool(pulse)
        was_healthy = started and (pulse == SERVED or from_outside or lasted)
        return _EngineExit(failure, started, was_healthy)
