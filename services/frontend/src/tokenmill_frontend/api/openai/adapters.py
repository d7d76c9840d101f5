"""Loading and unloading adapters while the server runs."""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

import msgspec

from tokenmill_config import LoraConfig
from tokenmill_config.settings.lora_modules import LoraModule
from tokenmill_frontend.api.errors import Refusal
from tokenmill_frontend.lora.catalog import Catalog, Entry
from tokenmill_frontend.lora.files import OutOfBounds, read_adapter
from tokenmill_protocol.adapters import InvalidAdapter
from tokenmill_protocol.validation import InvalidRequest

_log = logging.getLogger(__name__)


class UnloadAdapterRequest(msgspec.Struct, kw_only=True):
    lora_name: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]


class LoadAdapterRequest(UnloadAdapterRequest, kw_only=True):
    lora_path: Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False
    """Replace the adapter that has this name."""


class AdapterUpdates:
    """On success, each method returns the same message as vLLM."""

    def __init__(self, catalog: Catalog, config: LoraConfig) -> None:
        self._catalog = catalog
        self._config = config
        self._one_at_a_time = asyncio.Lock()

    async def load(self, request: LoadAdapterRequest) -> str:
        self._check_allowed()
        name, path, roots = request.lora_name, request.lora_path, self._config.allowed_lora_dirs
        async with self._one_at_a_time:
            if name in self._catalog.entries and not request.load_inplace:
                raise InvalidRequest(
                    "lora_name",
                    f"The adapter `{name}` has already been loaded. load_inplace replaces it.",
                )
            try:
                adapter = await asyncio.to_thread(read_adapter, Path(path), roots)
                self._catalog.add(Entry(LoraModule(name, path), adapter))
            except InvalidAdapter as error:
                status = 403 if isinstance(error, OutOfBounds) else 400
                message = f"The adapter `{name}` cannot be used: {error}."
                raise Refusal(status, message, "lora_path") from None
        return f"Success: LoRA adapter '{name}' added successfully."

    async def unload(self, request: UnloadAdapterRequest) -> str:
        self._check_allowed()
        name = request.lora_name
        async with self._one_at_a_time:
            if self._catalog.entries.pop(name, None) is None:
                raise Refusal(404, f"The adapter `{name}` cannot be found.", "lora_name")
        _log.info("Unloaded the adapter %r.", name)
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _check_allowed(self) -> None:
        if not (self._config.enable_lora and self._config.allow_runtime_lora_updating):
            raise Refusal(
                404,
                "This route is off. Start the server with --enable-lora, "
                "--allow-runtime-lora-updating and --allowed-lora-dirs.",
            )
