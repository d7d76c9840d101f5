"""Finds and reads the adapter that a `LoRARequest` names."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokenmill.lora.request import LoRARequest
from tokenmill_config import ConfigError
from tokenmill_frontend import Generator
from tokenmill_frontend.lora.files import read_adapter, stamps
from tokenmill_hub.model_files import locate_adapter
from tokenmill_protocol.adapters import Adapter, InvalidAdapter

_MIN_CACHED = 8


class AdapterFinder:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._max_cached = max(_MIN_CACHED, generator.config.lora.max_loras)
        self._cache: dict[Path, tuple[object, Adapter]] = {}
        """Each folder's file stamps and adapter, with the least recently used first."""

    def find_all(self, requests: Sequence[LoRARequest | None]) -> list[Adapter | None]:
        """Look up each distinct request once. Raise ValueError for one that cannot be used."""
        for request in requests:
            if not isinstance(request, LoRARequest | None):
                raise ValueError(f"lora_request has a {type(request).__name__}, not a LoRARequest.")
        found = {request: self._find(request) for request in dict.fromkeys(requests) if request}
        return [found[request] if request else None for request in requests]

    def _find(self, request: LoRARequest) -> Adapter:
        config, catalog = self._generator.config, self._generator.adapters
        if not config.lora.enable_lora:
            raise ValueError("lora_request needs LLM(enable_lora=True).")
        if not request.lora_path:
            if entry := catalog.entries.get(request.lora_name):
                return entry.adapter
            raise ValueError(f"The adapter {request.lora_name} needs a lora_path.")
        try:
            folder = locate_adapter(os.fspath(request.lora_path), config.model).absolute()
            adapter = self._read(folder)
            catalog.check(adapter)
        except (InvalidAdapter, ConfigError) as error:
            reason = str(error).removesuffix(".")
            raise ValueError(f"The adapter {request.lora_name} cannot be used: {reason}.") from None
        return adapter

    def _read(self, folder: Path) -> Adapter:
        """Cache only a folder's latest adapter, since one with embedding tables is large."""
        now, cached = stamps(folder), self._cache.pop(folder, None)
        if not cached or cached[0] != now:
            cached = now, read_adapter(folder)
        self._cache[folder] = cached
        for unused in list(self._cache)[: -self._max_cached]:
            self._cache.pop(unused, None)
        return cached[1]
