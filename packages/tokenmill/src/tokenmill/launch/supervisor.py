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
# An engine that stood this long was not in a crash loop, even if nobody asked it anything.
_SOUND_LIFE_SECONDS = 60.0


@dataclass(frozen=True)
class _Life:
    failure: ChildFailed
    started: bool
    sound: bool
    """Whether its end says nothing against the next one."""


class Supervisor:
    """A thread for each engine. From outside it is like a `Child` that ends if any gives up."""

    def __init__(self, config: Config, model: ResolvedModel, addresses: Sequence[str]) -> None:
        self._config = config
        self._model = model
        self._serving: set[int] = set()
        self._failures: list[Exception] = []
        self._ended, self._end = os.pipe()
        self._threads = [
            threading.Thread(target=self._keep, args=slot, name="supervisor", daemon=True)
            for slot in enumerate(addresses)
        ]
        for thread in self._threads:
            thread.start()

    def fileno(self) -> int:
        """Becomes readable when an engine cannot be started, or started again."""
        return self._ended

    def failure(self) -> Exception:
        return self._failures[0]

    def identify_model(self) -> ResolvedModel:
        """Call it while the engines load. From then on, restarts know the weights by content."""
        self._model = self._model.with_weights_hashed()
        return self._model

    def stop(self) -> None:
        os.write(self._end, b".")
        for thread in self._threads:
            thread.join()
        os.close(self._ended)
        os.close(self._end)

    def _keep(self, rank: int, address: str) -> None:
        try:
            self._restart_until_stopped(rank, address)
        except Exception as error:
            self._failures.append(error)
            os.write(self._end, b".")

    def _restart_until_stopped(self, rank: int, address: str) -> None:
        most, restarts, ever_started = self._config.fleet.max_engine_restarts, 0, False
        while life := self._live(rank, address):
            ever_started |= life.started
            restarts = 0 if life.sound else restarts
            if not ever_started or not most:
                raise life.failure
            if not life.started and self._files_changed():
                # Another try would end the same way. Engines that hold the model are worth keeping.
                if not self._serving:
                    raise life.failure
                while self._serving and self._files_changed():
                    if select.select([self], [], [], _RECHECK_SECONDS)[0]:
                        return
                continue
            if restarts == most:
                raise ChildFailed(
                    f"{life.failure} After {most} restarts in a row (--max-engine-restarts), "
                    "the engine is given up."
                )
            _log.warning("%s Starting the engine again.", life.failure)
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

    def _live(self, rank: int, address: str) -> _Life | None:
        """Run an engine to its end. None if the supervisor was stopped first."""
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

    def _watch(self, rank: int, engine: Child, pulses: int) -> _Life | None:
        # Later than the frontend gives up on it, since a kill cannot be taken back.
        patience = 2 * self._config.fleet.peer_timeout
        born, pulse, silent_ticks = time.monotonic(), b"", 0
        while True:
            sources = [self._ended, engine.fileno(), pulses]
            readable, _, _ = select.select(sources, [], [], _TICK_SECONDS)
            if self._ended in readable:
                return None
            if pulses in readable:
                pulse, silent_ticks = os.read(pulses, 4096)[-1:], 0
                self._serving.add(rank)
            elif readable:
                failure = engine.failure()
                break
            elif pulse and (silent_ticks := silent_ticks + 1) * _TICK_SECONDS >= patience:
                engine.stop(grace_seconds=0)
                failure = ChildFailed(f"The engine was frozen for {patience:g} s.")
                break
        from_outside = isinstance(failure, ChildKilled) or engine.exited_cleanly
        lasted = time.monotonic() - born > _SOUND_LIFE_SECONDS
        started = bool(pulse)
        return _Life(failure, started, started and (pulse == SERVED or from_outside or lasted))
