"""API keys: who may call, and whose prefix cache a request uses."""

import asyncio
import hashlib
import hmac

from tokenmill_config import Config
from tokenmill_config.fleet_secret import fleet_secret
from tokenmill_frontend.api.errors import Refusal

# Engines get salts that derive from keys. This makes it slow to test a guessed key against one.
_ROUNDS = 50_000


class ApiKeys:
    def __init__(self, config: Config) -> None:
        self._keys = [key.encode() for key in config.http.api_key]
        self._separate = bool(self._keys) and not config.http.share_prefix_cache
        secret = fleet_secret(config.fleet) if self._separate else None
        self._salt = f"tokenmill prefix cache {secret or ''}".encode()
        self._tenants: dict[bytes, asyncio.Future[bytes]] = {}

    @property
    def required(self) -> bool:
        return bool(self._keys)

    def authenticate(self, authorization: str) -> bytes:
        """Return the request's key, which is empty on a server that has none, or refuse."""
        if not self._keys:
            return b""
        scheme, _, token = authorization.encode("latin-1").partition(b" ")
        key = token.strip()
        if scheme.lower() != b"bearer" or not any(hmac.compare_digest(key, k) for k in self._keys):
            raise Refusal(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.")
        return key

    async def tenant(self, key: bytes) -> bytes | None:
        """The secret that sets a key's prefix cache apart, or None if the cache is shared.

        It depends on the key and the fleet's secret alone, so all frontends of a fleet agree on it.
        """
        if not self._separate:
            return None
        if key not in self._tenants:
            self._tenants[key] = asyncio.get_running_loop().run_in_executor(
                None, hashlib.pbkdf2_hmac, "sha256", key, self._salt, _ROUNDS
            )
        return await asyncio.shield(self._tenants[key])
