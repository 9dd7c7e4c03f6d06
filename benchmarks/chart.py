"""The pictures of docs/speed.md: whole runs, and collection against each peer."""

import statistics

from matplotlib.figure import Figure

STYLES = {"eager": ("#e69f00", -0.17), "compiled": ("#0072b2", 0.17)}  # colour, and offset


def chart(comparisons):
    figure = Figure(figsize=(8.5, 1.2 + 0.36 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.3", linewidth=0.8)
    for mode, (colour, offset) in STYLES.items():
        medians, lows, highs = zip(*(each.ratios[mode] for each in comparisons), strict=True)
        rows = [row + offset for row in range(len(comparisons))]
        axes.hlines(rows, lows, highs, color=colour, linewidth=4, alpha=0.35)
        axes.plot(medians, rows, "o", color=colour, markersize=5, label=mode)

    axes.set_xscale("log", base=2)
    left, right = axes.get_xlim()
    axes.set_xticks([x for x in (0.25, 0.35, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6) if left < x < right])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Our speed over the other's: median and quartiles. Right of 1, we are ahead")
    labels = [f"{each.workload} / {each.peer}" for each in comparisons]
    axes.set_yticks(range(len(comparisons)), labels)
    axes.set_ylim(len(comparisons) - 0.5, -0.5)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


BARS = {
    "warm": ("batchers", "#0072b2"),
    "cold": ("batchers, first run (cold cache)", "#8ec4e3"),
    "SBX": ("SBX (JAX)", "#e69f00"),
    "Stable-Baselines3": ("Stable-Baselines3", "0.55"),
}


def runs_chart(runs):
    """A group of bars for each `(title, seconds by contender)`, with a dot for each round."""
    figure = Figure(figsize=(8.5, 1.1 + 0.85 * len(runs)), layout="constrained")
    axes = figure.subplots()
    for row, (_, seconds) in enumerate(runs):
        for i, name in enumerate(name for name in BARS if name in seconds):
            (label, colour), y, own = BARS[name], row + 0.2 * i - 0.3, seconds[name]
            median = statistics.median(own)
            axes.barh(y, median, 0.18, color=colour, label=None if row else label)
            axes.plot(own, [y] * len(own), ".", color="0.15", markersize=3)
            axes.annotate(
                f"{median:.0f}", (max(own), y), (5, -3), textcoords="offset points", size=8
            )
    axes.set_yticks(range(len(runs)), [title.replace(", ", "\n") for title, _ in runs])
    axes.invert_yaxis()
    axes.set_xlabel("Seconds for the whole run, imports included: the median, and each round")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    return figure
