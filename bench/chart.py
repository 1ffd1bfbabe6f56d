"""Draws the ratios of a run, with Matplotlib."""

import io

from report import Row

NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


def chart(rows: list[Row], title: str) -> str:
    """An SVG with a bar for each row that has a peer, from 1 to its speed-up."""
    import matplotlib as mpl  # only those who ask for a chart need it
    from matplotlib.figure import Figure

    several = len({row.threads for row in rows}) > 1
    bars = [(row, ratio) for row in rows if (ratio := row.speed_up())]
    labels = [f"{row.label} ({row.threads})" if several else row.label for row, _ in bars]
    ratios = [ratio for _, ratio in bars]

    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}):
        figure = Figure(figsize=(6, 0.25 * len(bars) + 0.5))
        axes = figure.subplots()
        drawn = axes.barh(
            range(len(bars)),
            [ratio - 1 for ratio in ratios],
            left=1,
            tick_label=labels,
            color=["#2a6fb0" if ratio >= 1 else "#c8702a" for ratio in ratios],
        )
        axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in ratios], padding=3)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g} x")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=title, ylim=(len(bars), -1))
        axes.set_xlim(min([1, *ratios]) / 1.4, max([1, *ratios]) * 1.4)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata=NO_METADATA)
    return svg.getvalue()
