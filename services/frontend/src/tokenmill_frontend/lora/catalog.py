"""The adapters that this frontend serves, by name.

Only the frontend knows the names; engines know an adapter by its digest. A request keeps the
adapter that its name stood for when it arrived.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill_config import Config, ConfigError
from tokenmill_config.settings.lora_modules import LoraModule
from tokenmill_frontend.fleet.pool import Pool
from tokenmill_frontend.lora.added_tokens import check_added_tokens
from tokenmill_frontend.lora.files import read_adapter
from tokenmill_frontend.text.tokenizer import Tokenizer
from tokenmill_hub.model_files import locate_adapter
from tokenmill_protocol.adapter_fit import fit_adapter
from tokenmill_protocol.adapters import Adapter, InvalidAdapter

_log = logging.getLogger(__name__)


class Entry(NamedTuple):
    module: LoraModule
    adapter: Adapter


def read_lora_modules(config: Config) -> list[Entry]:
    entries = []
    for module in config.lora.modules:
        with _as_config_error(module):
            entries.append(Entry(module, read_adapter(locate_adapter(module.path, config.model))))
    return entries


class Catalog:
    """Owns the weights of every served adapter, so that any engine can be sent them at any time.

    An adapter is added only if it suits the tokenizer and at least one engine.
    """

    def __init__(
        self, pool: Pool, tokenizer: Tokenizer, model_names: Sequence[str], entries: Sequence[Entry]
    ) -> None:
        """Add the adapters of `--lora-modules`. The pool's `first_model` must be known."""
        self.entries: dict[str, Entry] = {}
        self._pool = pool
        self._tokenizer = tokenizer
        self._model_names = model_names
        for entry in entries:
            with _as_config_error(entry.module):
                self.add(entry)

    def add(self, entry: Entry) -> None:
        """Serve an adapter, replacing any of the same name. Raises `InvalidAdapter`."""
        if entry.module.name in self._model_names:
            raise InvalidAdapter("that is the name of the model itself")
        self.check(entry.adapter)
        self.entries[entry.module.name] = entry
        _log.info("Serving the adapter %r (%s).", entry.module.name, entry.adapter.digest[:12])

    def check(self, adapter: Adapter) -> None:
        """Raises `InvalidAdapter` unless the tokenizer suits it, and some engine can take it."""
        self._check_engines(adapter)
        check_added_tokens(adapter.added_tokens, self._tokenizer.backend.token_to_id)

    def _check_engines(self, adapter: Adapter) -> None:
        models = [engine.model for engine in list(self._pool.engines.values())]
        first, *others = models or [self._pool.first_model.result()]
        for model in others:
            with contextlib.suppress(InvalidAdapter):
                fit_adapter(adapter, model.lora)
                return
        fit_adapter(adapter, first.lora)


@contextlib.contextmanager
def _as_config_error(module: LoraModule) -> Iterator[None]:
    try:
        yield
    except (InvalidAdapter, ConfigError) as error:
        reason = str(error).removesuffix(".")
        raise ConfigError(f"--lora-modules {module.name} cannot be used: {reason}.") from None
