"""Sends LoRA adapters to one engine, each just before the first request that needs it there."""

import weakref

from tokenmill_frontend.fleet.connection import Connection
from tokenmill_protocol.adapter_fit import fit_adapter
from tokenmill_protocol.adapters import Adapter, InvalidAdapter
from tokenmill_protocol.messages import DropAdapter, LoraFacts


class AdapterSender:
    def __init__(self, connection: Connection, model: LoraFacts | None) -> None:
        self._connection = connection
        self._model = model
        self._supported: weakref.WeakKeyDictionary[Adapter, bool] = weakref.WeakKeyDictionary()
        self._sent: dict[str, weakref.ref[Adapter]] = {}

    def is_supported(self, adapter: Adapter) -> bool:
        if adapter not in self._supported:
            try:
                self._supported[adapter] = bool(fit_adapter(adapter, self._model))
            except InvalidAdapter:
                self._supported[adapter] = False
        return self._supported[adapter]

    def send(self, adapter: Adapter) -> None:
        if adapter.digest not in self._sent:
            for part in adapter.parts():
                self._connection.send(part)
        self._sent[adapter.digest] = weakref.ref(adapter)

    def drop_unused(self) -> None:
        """Tell the engine to forget adapters that are unloaded and that no request still uses."""
        for digest in [digest for digest, adapter in self._sent.items() if adapter() is None]:
            del self._sent[digest]
            self._connection.send(DropAdapter(digest))
