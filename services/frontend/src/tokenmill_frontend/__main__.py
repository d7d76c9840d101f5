"""The frontend's entry point when the launcher starts it as a child process."""

from tokenmill_config import ConfigError, from_json
from tokenmill_config.logs import configure_logging
from tokenmill_frontend.http.server import serve
from tokenmill_protocol.process import Launch, run_child


def main(launch: Launch) -> None:
    """Serve the engines in `launch.address`, which has one address on each line."""
    config = from_json(launch.config)
    configure_logging(config.log, "frontend")
    serve(config, launch.address.split("\n"))


if __name__ == "__main__":
    run_child(main, explained=(ConfigError,))
