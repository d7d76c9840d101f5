"""Measure what a JSON schema on every request adds to the time per token."""

import argparse
import asyncio
import statistics

from tools.bench.workloads import OURS, SAMPLED, Workload, drive, started

ROUNDS = 5
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["miller", "farmer", "carter"]},
        "notes": {"type": "string"},
    },
    "required": ["name", "age", "role", "notes"],
}
# Too long to complete, so that both kinds of request generate the same number of tokens.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}


def milliseconds_per_token(url: str, streams: int, fields: dict[str, object]) -> float:
    work = Workload(streams, streams, (16, 16), (128, 128), fields=SAMPLED | fields)
    replies = asyncio.run(drive(url, work)).replies
    return 1e3 * statistics.mean((r.end - r.arrivals[0]) / (r.output_tokens - 1) for r in replies)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    kinds: list[dict[str, object]] = [{}, {"structured_outputs": {"json": SCHEMA}}]
    print("| streams | plain, ms | with a schema, ms | ratio |\n| --- | --- | --- | --- |")
    with started(OURS) as server:
        for streams in (1, 16):
            # Interleaved, so that a change in the machine's speed affects every case equally.
            rounds = [
                [milliseconds_per_token(server.url, streams, fields) for fields in kinds]
                for _ in range(ROUNDS)
            ]
            plain, constrained = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"| {streams} | {plain:.1f} | {constrained:.1f} | {constrained / plain:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
