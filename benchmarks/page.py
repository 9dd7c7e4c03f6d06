"""The manual's tables and charts of speed, from stored turns: `python -m benchmarks.page`."""

import re
from pathlib import Path

from . import results
from .chart import chart, runs_chart
from .tables import comparisons, run_seconds, tables

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"


def hardware(machine, measured):
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    minutes = sum(workload["seconds"] for workload in measured.values()) / 60
    busy = max(workload["busy_percent"] for workload in measured.values())
    return (
        f"{machine['processor']}, {machine['cores']} cores, {machine['gigabytes']} GB, "
        f"{machine['system']}.\n{versions}.\nThe measurement takes {minutes:.0f} minutes. "
        f"Just before each workload, the machine was at most {busy:.0f}% busy."
    )


def main():
    """Replace what lies between each `<!-- name -->` and its `<!-- end -->`."""
    stored = results.load()
    measured = stored["workloads"]
    blocks = tables(measured) | {"hardware": hardware(stored["machine"], measured)}
    if compared := list(comparisons(measured)):
        chart(compared).savefig(PAGE.with_suffix(".png"), dpi=110)
        blocks["chart"] = "![Our collecting speed over that of each peer, by workload](speed.png)"

    if runs := list(run_seconds(measured)):
        runs_chart(runs).savefig(PAGE.with_name("runs.png"), dpi=110)

    def fill(match):
        return f"<!-- {match[1]} -->\n{blocks.get(match[1], 'Not measured.')}\n<!-- end -->"

    for page in (PAGE, PAGE.parent / "reference" / "benchmarks.md"):
        text = re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", fill, page.read_text("utf-8"))
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
