"""What a restarted engine does if the model's files are no longer the server's model."""

import logging
import time

import zmq

from tokenmill_engine.port import Port
from tokenmill_hub.model_identity import ModelChanged, ResolvedModel
from tokenmill_protocol.messages import Hello, Unavailable

_log = logging.getLogger(__name__)

_RECHECK_MILLISECONDS = 250


def wait_for_files(model: ResolvedModel, port: Port, seconds: float) -> ResolvedModel:
    """Return the model once its files are as they were. After `seconds`, raise `ModelChanged`.

    Meanwhile frontends are told the reason, so that their clients are.
    """
    deadline, poller = None, zmq.Poller()
    port.watch(poller)
    while True:
        try:
            return model.checked()
        except ModelChanged as change:
            if deadline is None:
                _log.error("%s", change)
                deadline = time.monotonic() + seconds
            port.stay_reachable()
            poller.poll(_RECHECK_MILLISECONDS)
            for route, message in port.receive():
                if isinstance(message, Hello):
                    port.send(route, Unavailable(str(change)))
            if time.monotonic() >= deadline:
                raise
