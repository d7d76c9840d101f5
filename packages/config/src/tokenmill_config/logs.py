"""The log format that all services share."""

import logging
import re
import sys

from tokenmill_config.settings.sections import LogConfig

# Characters that could end a line, move a terminal's cursor or reverse the text.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def configure_logging(log: LogConfig, service: str) -> None:
    """Send this process's logs to stderr. Libraries log only their warnings and errors."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LineFormatter(service))
    level = logging.getLevelNamesMapping()[log.log_level.upper()]
    handler.addFilter(
        lambda record: (
            record.name.startswith(("tokenmill", "__main__")) or record.levelno >= logging.WARNING
        )
    )
    logging.basicConfig(level=level, handlers=[handler], force=True)


class _LineFormatter(logging.Formatter):
    """Escapes control characters and indents tracebacks, so no message can forge a log line."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        lines = [f"{time} {record.levelname} {self._service}: {record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n  | ".join(_CONTROLS.sub(_escape, line) for line in lines)


def _escape(control: re.Match[str]) -> str:
    return control[0].encode("unicode_escape").decode()
