"""`tokenmill run-batch`: a file of requests in, a file of replies out."""

import itertools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Never

from tqdm import tqdm

from tokenmill.batch_input import Entry, Line, count_lines, open_lines, read_entry
from tokenmill.batch_output import Record, answer_record, error_record, open_output
from tokenmill.local_core import LocalCore, open_local_core
from tokenmill.loop_thread import Tasks
from tokenmill_config import Config, ConfigError, with_settings
from tokenmill_config.folders import user_path
from tokenmill_frontend import Api
from tokenmill_frontend.failures import CrashesEngines, GenerationFailed
from tokenmill_protocol.process import ChildFailed

_log = logging.getLogger(__name__)

# Lines in the works, and records that wait for an earlier one, are kept up to this size.
_MOST_HELD_BYTES = 64 * 2**20
_SECONDS_BETWEEN_LOGGED_BARS = 10


def run_batch(config: Config, input: Path, output: Path) -> None:
    """Answer the lines of `input` that `output` has no record for yet."""
    input, output = user_path(input), user_path(output)
    if input.is_file() and output.is_file() and input.samefile(output):
        raise ConfigError(f"{output} is the input file. Give another --output-file.")
    with open_lines(input, config) as lines, open_output(output) as out:
        total = count_lines(input, config)
        left = out.resume(lines)
        first = next(left, None)
        if out.records:
            _log.info("%s already has %d records, which are kept.", output, out.records)
        if first is not None:
            # `_records` bounds the queue by waiting, where the frontend would refuse.
            bounds = ("max_num_queued_reqs", "max_queued_bytes")
            unbounded = with_settings(config, dict.fromkeys(bounds, sys.maxsize))
            with open_local_core(unbounded) as core, _bar(out.records, total) as bar:
                for record in _records(core, itertools.chain([first], left), bar):
                    out.write(record)
    _log.log(
        logging.WARNING if out.failures else logging.INFO,
        "%s is complete: %d answered, %d failed.",
        output,
        out.records - out.failures,
        out.failures,
    )


def _bar(done: int, total: int | None) -> "tqdm[Never]":
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(
        desc="Running batch", unit="req", initial=done, total=total, mininterval=pause, miniters=1
    )


def _records(core: LocalCore, lines: Iterator[Line], bar: "tqdm[Never]") -> Iterator[Record]:
    """Answer many lines at once, and give their records in the order of the lines."""
    api, config = Api(core.generator), core.generator.config
    most_choices = 2 * config.scheduler.max_num_seqs * config.fleet.data_parallel_size
    running: dict[int, tuple[int, int]] = {}
    finished: dict[int, Record] = {}
    choices = held = due = 0
    numbered = enumerate(lines)
    with Tasks[Record](core.thread) as tasks:
        while True:
            while choices < most_choices and held < _MOST_HELD_BYTES:
                if (item := next(numbered, None)) is None:
                    break
                turn, line = item
                entry = read_entry(line, config)
                running[turn] = width, size = _choices(entry), len(line.text or "")
                choices, held = choices + width, held + size
                tasks.start(turn, _answer(api, line, entry))
            if not running:
                return
            turn, finished[turn] = tasks.take()
            bar.update()
            width, size = running.pop(turn)
            choices, held = choices - width, held - size + len(finished[turn].json)
            while record := finished.pop(due, None):
                yield record
                due, held = due + 1, held - len(record.json)


def _choices(entry: Entry) -> int:
    """How many places a line takes in the engine."""
    request = entry.request
    return 1 if isinstance(request, Exception) else max(1, request.n) * request.prompt_count


async def _answer(api: Api, line: Line, entry: Entry) -> Record:
    if isinstance(entry.request, Exception):
        return error_record(line, entry.custom_id, entry.request)
    try:
        return answer_record(line, entry.custom_id, await api.reply(entry.request))
    except Exception as error:
        # A record is final, so a line that failed only for want of an engine must not get one.
        blameless = isinstance(error, GenerationFailed) and not isinstance(error, CrashesEngines)
        if blameless and not api.generator.healthy:
            raise ChildFailed(f"{error} Run the same command again to resume.") from error
        return error_record(line, entry.custom_id, error)
