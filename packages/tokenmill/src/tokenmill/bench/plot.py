"""Latency against throughput, with a point for each run of a sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tokenmill.bench.report import load_of

_PANELS = {"ttft": "Time to first token", "itl": "Time between chunks"}


def save_plot(results: Sequence[Mapping[str, Any]], tail: float, path: Path) -> None:
    """Plot the median, and the percentile `tail`."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(results[0]["model_id"], parse_math=False)
    for place, (metric, title) in enumerate(_PANELS.items(), start=1):
        axes = figure.add_subplot(1, len(_PANELS), place)
        runs = [result for result in results if result[f"median_{metric}_ms"] is not None]
        throughputs = [run["output_throughput"] for run in runs]
        for name, style in (("median", "o-"), (f"p{tail:g}", "s--")):
            axes.plot(throughputs, [run[f"{name}_{metric}_ms"] for run in runs], style, label=name)
        for run in runs:
            axes.annotate(
                load_of(run) + (f"\n{run['failed']} failed" if run["failed"] else ""),
                (run["output_throughput"], run[f"p{tail:g}_{metric}_ms"]),
                xytext=(-4, 6),
                textcoords="offset points",
                horizontalalignment="right",
                fontsize=8,
            )
        axes.update_datalim([(0, 0)])
        axes.margins(0.1)
        axes.set(title=title, xlabel="output tokens/s", ylabel="ms", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
