"""From a `LoRARequest` to its adapter."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokenmill.lora.request import LoRARequest
from tokenmill_config import ConfigError
from tokenmill_frontend import Generator
from tokenmill_frontend.lora.files import read_adapter, stamps
from tokenmill_hub.model_files import locate_adapter
from tokenmill_protocol.adapters import Adapter, InvalidAdapter

_FEWEST_KEPT = 8


class AdapterFinder:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._most_kept = max(_FEWEST_KEPT, generator.config.lora.max_loras)
        self._kept: dict[Path, tuple[object, Adapter]] = {}
        """With the stamps of its files. The one that was used last comes last."""

    def find_all(self, requests: Sequence[LoRARequest | None]) -> list[Adapter | None]:
        """Raises ValueError. Each is looked up once, however many prompts have it."""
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
        """Only a folder's latest adapter is kept, since one with whole tables is large."""
        now, kept = stamps(folder), self._kept.pop(folder, None)
        if not kept or kept[0] != now:
            kept = now, read_adapter(folder)
        self._kept[folder] = kept
        for unused in list(self._kept)[: -self._most_kept]:
            self._kept.pop(unused, None)
        return kept[1]
