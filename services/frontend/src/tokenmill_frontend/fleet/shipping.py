"""Getting adapters to one engine: each goes ahead of the first request that needs it there."""

import weakref

from tokenmill_frontend.fleet.connection import Connection
from tokenmill_protocol.adapter_fit import fit_adapter
from tokenmill_protocol.adapters import Adapter, InvalidAdapter
from tokenmill_protocol.messages import DropAdapter, LoraFacts


class Shipping:
    def __init__(self, connection: Connection, model: LoraFacts | None) -> None:
        self._connection = connection
        self._model = model
        self._fitting: weakref.WeakKeyDictionary[Adapter, bool] = weakref.WeakKeyDictionary()
        self._sent: dict[str, weakref.ref[Adapter]] = {}

    def fits(self, adapter: Adapter) -> bool:
        if adapter not in self._fitting:
            try:
                self._fitting[adapter] = bool(fit_adapter(adapter, self._model))
            except InvalidAdapter:
                self._fitting[adapter] = False
        return self._fitting[adapter]

    def send(self, adapter: Adapter) -> None:
        if adapter.digest not in self._sent:
            for part in adapter.parts():
                self._connection.send(part)
        self._sent[adapter.digest] = weakref.ref(adapter)

    def drop_unused(self) -> None:
        """Those that neither a name nor a request holds any longer."""
        for digest in [digest for digest, adapter in self._sent.items() if adapter() is None]:
            del self._sent[digest]
            self._connection.send(DropAdapter(digest))
