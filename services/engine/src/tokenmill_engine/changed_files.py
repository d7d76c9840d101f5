"""What a restarted engine does if the model's files are no longer the server's model."""

import logging
import time

import zmq

from tokenmill_engine.frontend_socket import FrontendSocket
from tokenmill_hub.model_identity import ModelChanged, ResolvedModel
from tokenmill_protocol.messages import Hello, Unavailable

_log = logging.getLogger(__name__)

_RECHECK_MILLISECONDS = 250


def wait_for_files(
    model: ResolvedModel, frontend_socket: FrontendSocket, seconds: float
) -> ResolvedModel:
    """Return the model once its files are as they were. After `seconds`, raise `ModelChanged`.

    Meanwhile frontends are told the reason, so that their clients are.
    """
    deadline, poller = None, zmq.Poller()
    frontend_socket.watch(poller)
    while True:
        try:
            return model.checked()
        except ModelChanged as change:
            if deadline is None:
                _log.error("%s", change)
                deadline = time.monotonic() + seconds
            frontend_socket.stay_reachable()
            poller.poll(_RECHECK_MILLISECONDS)
            for route, message in frontend_socket.receive():
                if isinstance(message, Hello):
                    frontend_socket.send(route, Unavailable(str(change)))
            if time.monotonic() >= deadline:
                raise
