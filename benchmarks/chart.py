"""The comparison as bars: medians, with whiskers over the range of the rounds."""

from statistics import median


def draw(results, path):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    heights = [len(by_system) + 3 for by_system in results.values()]
    size = (7, 0.2 * sum(heights))
    figure, panels = pyplot.subplots(len(results), figsize=size, height_ratios=heights, layout="constrained")
    for panel, (work, by_system) in zip(panels, results.items(), strict=True):
        for name, values in by_system.items():
            middle, colour = median(values), "#2563eb" if name.startswith("queuety") else "#a8b0bd"
            whiskers = [[middle - min(values)], [max(values) - middle]]
            bar = panel.barh(name, middle, xerr=whiskers, color=colour, error_kw={"linewidth": 0.8})
            panel.bar_label(bar, [f"{middle:.0f}" if middle >= 100 else f"{middle:.1f}"], padding=4)
        better = "more" if "a second" in work else "less"
        panel.set_title(f"{work} ({better} is better)", loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)
