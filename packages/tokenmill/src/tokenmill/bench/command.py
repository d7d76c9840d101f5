"""Runs a sweep, and reports it."""

import argparse
import asyncio
import importlib.util
import itertools
import json
import math
import random
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from tokenmill.bench.flags import BACKENDS, SAMPLING, parse_flags
from tokenmill.bench.load import run_load, send
from tokenmill.bench.report import summarize, table
from tokenmill.bench.workload import Workload, arrival_times
from tokenmill.client.api import ApiError, Server
from tokenmill_config import ConfigError
from tokenmill_config.sources.environment import client_api_key
from tokenmill_config.sources.flag_parser import FlagParser

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def bench(parser: FlagParser, argv: Sequence[str]) -> None:
    arguments = parse_flags(parser, argv)
    # Checked first, so that a long sweep does not end with nowhere to put its results.
    result_file = _result_file(arguments)
    if arguments.plot:
        _check_plot(arguments.plot)
    results = asyncio.run(_report_sweep(arguments, result_file))
    if result_file:
        print(f"Wrote {result_file}")
    if arguments.plot:
        from tokenmill.bench.plot import save_plot

        save_plot(results, max(arguments.metric_percentiles), arguments.plot)
        print(f"Wrote {arguments.plot}")
    if failed := sum(result["failed"] for result in results):
        total = sum(result["num_prompts"] for result in results)
        raise ApiError(f"{failed} of {total} requests failed.")


async def _report_sweep(arguments: argparse.Namespace, file: Path | None) -> list[dict[str, Any]]:
    is_sweep = len(arguments.max_concurrency) * len(arguments.request_rate) > 1
    results = []
    async for result in _sweep(arguments):
        results.append(result)
        print(table(result, arguments.metric_percentiles), end="\n\n", flush=True)
        # After every run, so that Ctrl-C keeps those that are done.
        if file:
            file.write_text(json.dumps(results if is_sweep else result, indent=2) + "\n")
    return results


async def _sweep(arguments: argparse.Namespace) -> AsyncIterator[dict[str, Any]]:
    # With a fixed default, a second benchmark would find its prompts in the server's cache.
    seed = random.randrange(2**32) if arguments.seed is None else arguments.seed
    rng = random.Random(seed)
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    url = arguments.base_url or f"http://{host}:{arguments.port}"
    server = Server(url, arguments.api_key or client_api_key(), arguments.timeout)
    async with server.connect() as client:
        model = arguments.served_model_name or arguments.model or await client.first_model()
        workload = _workload(arguments, model)
        for body in workload.requests(arguments.num_warmups, rng):
            await send(client, workload.path, body)
        for limit, rate in itertools.product(arguments.max_concurrency, arguments.request_rate):
            count = arguments.num_prompts or max(64, 4 * (limit or 0))
            times, bodies = arrival_times(count, rate, rng), workload.requests(count, rng)
            schedule = list(zip(times, bodies, strict=True))
            progress = not arguments.disable_tqdm
            run = await run_load(client, workload.path, schedule, limit, progress=progress)
            yield {
                "model_id": model,
                "seed": seed,
                "num_prompts": count,
                "max_concurrency": limit,
                "request_rate": None if math.isinf(rate) else rate,
                **summarize(run, arguments.metric_percentiles),
            }


def _workload(arguments: argparse.Namespace, model: str) -> Workload:
    fields = {name: value for name in SAMPLING if (value := getattr(arguments, name)) is not None}
    if arguments.ignore_eos:
        fields["ignore_eos"] = True
    return Workload(
        path="/" + (arguments.endpoint or BACKENDS[arguments.backend]).lstrip("/"),
        input_len=arguments.input_len,
        output_len=arguments.output_len,
        prefix_len=arguments.prefix_len,
        range_ratio=arguments.range_ratio,
        fields={"model": model, **fields, **arguments.extra_body},
    )


def _result_file(arguments: argparse.Namespace) -> Path | None:
    if not (arguments.save_result or arguments.result_filename):
        return None
    name = arguments.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")
    path: Path = arguments.result_dir / name
    _check_writable(path)
    return path


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib. Install it, or tokenmill's `plot` extra.")
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise ConfigError(f"--plot {path} should end in one of {', '.join(_PLOT_FORMATS)}.")
    _check_writable(path)


def _check_writable(path: Path) -> None:
    try:
        existed = path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
