"""Draws the results of `benchmarks.peers` as a bar chart."""

from html import escape

WIDTH, LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, GAP, TOP = 760, 130, 430, 18, 14, 48
OURS, THEIRS = "#1f6feb", "#8c959f"


def bar_chart(title, groups):
    """SVG for `groups`, which maps each workload to its systems' rates, Foredraft's first."""
    scale = BAR_WIDTH / max(rate for rates in groups.values() for rate in rates.values())
    shapes, y = [f'<text x="16" y="28" font-size="15" font-weight="bold">{escape(title)}</text>'], TOP
    for workload, rates in groups.items():
        shapes.append(f'<text x="16" y="{y + 13}">{escape(workload)}</text>')
        for index, (system, rate) in enumerate(rates.items()):
            length, colour = rate * scale, THEIRS if index else OURS
            shapes += [
                f'<rect x="{LABEL_WIDTH}" y="{y}" width="{length:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{LABEL_WIDTH + length + 6:.0f}" y="{y + 13}">{rate:.1f}  {escape(system)}</text>',
            ]
            y += BAR_HEIGHT
        y += GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
