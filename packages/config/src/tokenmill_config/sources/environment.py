"""Settings from environment variables."""

import logging
import os
import re
from collections.abc import Iterator, Mapping

from tokenmill_config.errors import suggestion
from tokenmill_config.settings.catalog import SETTINGS
from tokenmill_config.sources.merge import KNOWN_NAMES, GivenValue
from tokenmill_config.sources.vllm_flags import VARIABLE_ALIASES

logger = logging.getLogger(__name__)

_PREFIX = "TOKENMILL_"
# For a service called tokenmill, Kubernetes and Docker's links set variables of these forms, and a
# TOKENMILL_PORT that holds a URL. They are not settings.
_LINK_NAME = re.compile(r"(.*_)?(SERVICE_(HOST|PORT.*)|PORT_\d+_(TCP|UDP|SCTP).*)|NAME|ENV_.*")
_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://")


def variable(name: str) -> str:
    return _PREFIX + name.upper()


def client_api_key() -> str | None:
    """Return the default API key for the commands that call a server."""
    return os.environ.get("OPENAI_API_KEY")


def read_environment(environ: Mapping[str, str]) -> Iterator[GivenValue]:
    """An empty variable counts as unset, since Compose passes an unset one on as empty."""
    for key, name in VARIABLE_ALIASES.items():
        if environ.get(key):
            yield GivenValue(name, environ[key], key)
    for key, value in environ.items():
        name = key.removeprefix(_PREFIX)
        if name == key or not value or _describes_link(name, value):
            continue
        if name.lower() in KNOWN_NAMES:
            yield GivenValue(name.lower(), value, key)
        else:
            # Only a warning: the environment is shared with programs that the user did not write.
            nearest = suggestion(name.lower(), SETTINGS, variable)
            logger.warning("Ignoring %s, which is not a setting.%s", key, nearest)


def _describes_link(name: str, value: str) -> bool:
    return bool(_LINK_NAME.fullmatch(name) or (name.endswith("PORT") and _LINK_VALUE.match(value)))
