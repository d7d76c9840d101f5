"""The `tokenmill-frontend` command: serves the API from engines that it reaches over TCP."""

import sys
from collections.abc import Sequence

from tokenmill_config import ConfigError, LogConfig
from tokenmill_config.logs import configure_logging
from tokenmill_config.sources.command_line import parse_config
from tokenmill_config.sources.flag_parser import FlagParser
from tokenmill_frontend.http.server import serve
from tokenmill_protocol.process import ChildFailed


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return the exit status."""
    configure_logging(LogConfig(), "frontend")
    parser = FlagParser(
        "tokenmill-frontend",
        "Serve OpenAI's API from tokenmill's engines.",
        "%(prog)s [MODEL] --engines HOST[:PORT] ... [flags]",
    )
    try:
        config, _ = parse_config(parser, sys.argv[1:] if argv is None else argv)
        configure_logging(config.log, "frontend")
        serve(config, config.fleet.engines)
    except (ConfigError, ChildFailed) as error:
        print(f"tokenmill-frontend: {error}", file=sys.stderr)
        return 1
    return 0
