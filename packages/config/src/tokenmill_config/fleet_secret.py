"""The secret that a fleet shares, from its flag or its file."""

from tokenmill_config.errors import ConfigError
from tokenmill_config.settings.sections import FleetConfig
from tokenmill_config.text_files import read_text

# Someone who records a handshake can brute-force the secret offline, so it must be long.
_MIN_LENGTH = 16


def fleet_secret(fleet: FleetConfig) -> str | None:
    secret = read_text(fleet.fleet_secret_file) if fleet.fleet_secret_file else fleet.fleet_secret
    if secret is None:
        return None
    if len(secret.strip()) < _MIN_LENGTH:
        raise ConfigError(
            f"The secret in {fleet.fleet_secret_file or '--fleet-secret'} has fewer than "
            f"{_MIN_LENGTH} characters. `openssl rand -hex 32` makes a good one."
        )
    return secret.strip()
