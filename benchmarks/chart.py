"""One chart of the ratios that have a target."""

import matplotlib.pyplot as plt


def draw(rows, path):
    rows = [row for row in reversed(rows) if row.beside and row.target is not None]
    panels = {
        "Time, beside the other's: shorter is better": [row for row in rows if row.at_most],
        "Rate, beside the other's: longer is better": [row for row in rows if row.at_least],
    }
    panels = {title: rows for title, rows in panels.items() if rows}
    plt.rcParams["svg.fonttype"] = "none"
    heights = [len(rows) for rows in panels.values()]
    size = (9, 1.5 + 0.32 * len(rows))
    figure, axes = plt.subplots(len(panels), squeeze=False, height_ratios=heights, figsize=size, layout="constrained")
    for (axis,), (title, rows) in zip(axes, panels.items(), strict=True):
        labels = [f"{row.work.partition(':')[0]} / {row.beside}".replace("`", "") for row in rows]
        spread = [[row.median - min(row.values) for row in rows], [max(row.values) - row.median for row in rows]]
        colours = ["#4c9f70" if row.met else "#e0a030" for row in rows]
        axis.barh(labels, [row.median for row in rows], xerr=spread, color=colours, ecolor="#777")
        axis.scatter([row.target for row in rows], labels, marker="|", s=220, color="black", label="target", zorder=3)
        axis.set_title(title, loc="left", fontsize=10)
        axis.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})
