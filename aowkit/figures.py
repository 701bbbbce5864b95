"""Draw a figure from the CSV file of the same name, with one panel for each run, or each scheme, in it.

python -m aowkit.figures out/figure3.csv --out out/figure3.png
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from aowkit import console, files, tables
from aowkit.console import InputError
from aowkit.evidence import ALPHA
from aowkit.rows import FLAG_COLUMNS, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RED = "#c0392b"
BLUE = "#1f6fb4"
MARKERS = "osD^vP"
MAX_EVIDENCE = 200  # -log10 p; stronger evidence is drawn here
LABELED_ATTACK_COUNT = 4  # of the attacks that win, the cheapest are labeled
PANEL_INCHES = (7, 4)
DPI = 110


def get_values(rows: list[Row], name: str) -> list[float]:
    return [float(row[name]) for row in rows]


def set_log_ticks(axes: Axes, rows: list[Row], name: str, label: str) -> None:
    axes.set(xscale="log", xlabel=label)
    axes.set_xticks(get_values(rows, name), [row[name] for row in rows])
    axes.minorticks_off()


def draw_figure2(axes: Axes, rows: list[Row]) -> None:
    sizes, lengths = (list(dict.fromkeys(row[name] for row in rows)) for name in ("data_size", "n"))
    markers = dict(zip(lengths, itertools.cycle(MARKERS)))
    for row in rows:
        point = float(row["utility_N@10"]), float(row["validity_N@10"])
        axes.scatter(*point, color=f"C{sizes.index(row['data_size'])}", marker=markers[row["n"]], alpha=0.75)
    for index, size in enumerate(sizes):
        axes.plot([], [], color=f"C{index}", linewidth=6, label=f"{size}% data")
    for length, marker in markers.items():
        axes.scatter([], [], color="grey", marker=marker, label=f"n = {length}")
    axes.set(xlabel="Utility after fine-tuning, NDCG@10 (%)", ylabel="Validity, NDCG@10 (%)", ylim=(-5, 105))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def draw_figure3(axes: Axes, rows: list[Row]) -> None:
    axes.plot(get_values(rows, "WDR"), get_values(rows, "validity_R@1"), "o-", color=BLUE)
    axes.set_ylabel("Validity, Recall@1 (%)", color=BLUE)
    axes.set_ylim(-5, 105)
    utility_axes = axes.twinx()
    utility = get_values(rows, "utility_N@10")
    utility_axes.plot(get_values(rows, "WDR"), utility, "s-", color=RED)
    utility_axes.set_ylabel("Utility, NDCG@10 (%)", color=RED)
    utility_axes.set_ylim(0.8 * min(utility), 1.1 * max(utility) + 0.01)  # a tight axis would dress noise up as a trend
    set_log_ticks(axes, rows, "WDR", "Watermark-to-data ratio")


def draw_figure4(axes: Axes, rows: list[Row]) -> None:
    axes.plot(get_values(rows, "M"), get_values(rows, "validity_R@1"), "o-", color=RED, label="Validity R@1")
    for k, shade in zip((100, 20, 10, 5, 1), ("C0", "C2", "C4", "C7", "C9"), strict=True):
        axes.plot(get_values(rows, "M"), get_values(rows, f"utility_R@{k}"), "s-", color=shade, label=f"Utility R@{k}")
    axes.set(ylabel="Recall (%)", ylim=(0, 105))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    set_log_ticks(axes, rows, "M", "M, the range of bottom items")


def draw_robustness(axes: Axes, rows: list[Row]) -> None:
    """One scheme. An attacker aims for the bottom right corner: the stolen model's recall, and no evidence."""
    recall = {row["attack"]: float(row["utility_R@10"]) for row in rows}
    evidence = {row["attack"]: min(MAX_EVIDENCE, -float(Decimal(row["p@100"]).log10())) for row in rows}
    threshold = -math.log10(ALPHA)
    attacks = [name for name in recall if not name.startswith("innocent")]
    successful_attacks = sorted(
        (name for name in attacks if evidence[name] < threshold), key=recall.__getitem__, reverse=True
    )
    for names, color in (
        ([name for name in attacks if name not in successful_attacks], BLUE),
        (successful_attacks[LABELED_ATTACK_COUNT:], RED),
    ):
        axes.scatter([recall[name] for name in names], [evidence[name] for name in names], color=color, alpha=0.6)
    for name, marker in zip(successful_attacks[:LABELED_ATTACK_COUNT], "*sD^", strict=False):
        axes.scatter(recall[name], evidence[name], s=90, color=RED, edgecolors="black", marker=marker, label=name)
    axes.axhline(threshold, color="grey", linestyle="--", label=f"p = {ALPHA:g}")
    axes.axvline(recall["none"], color=BLUE, linestyle=":", label="the stolen model")
    if "innocent own" in recall:
        axes.axvline(recall["innocent own"], color="black", linestyle=":", label="the attacker's model")
    axes.set_yscale("symlog", linthresh=threshold)
    axes.set_yticks(ticks := [0, 2, 5, 10, 20, 50, 100, MAX_EVIDENCE], map(str, ticks))
    axes.set(
        xlabel="Attacker's Recall@10 (%)", ylabel="Evidence in top-100 lists, -log10 p", ylim=(-0.5, 1.4 * MAX_EVIDENCE)
    )
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, fontsize="small")


FIGURES = {"figure2": draw_figure2, "figure3": draw_figure3, "figure4": draw_figure4, "robustness": draw_robustness}


def create_figure(width: float, height: float) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("figures need matplotlib, which the `plot` extra installs") from None
    return Figure((width, height), layout="constrained")


def save_figure(figure: Figure, png_path: str) -> None:
    from matplotlib import rc_context

    for file_format, path in ("pdf", Path(png_path).with_suffix(".pdf")), ("png", png_path):
        with files.open_atomic(path) as file, rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
            figure.savefig(file, format=file_format, dpi=DPI)


def main() -> None:
    parser = console.create_parser(__doc__)
    parser.add_argument("table", type=Path, help="figure2.csv, figure3.csv, figure4.csv or robustness.csv")
    parser.add_argument("--out", required=True, help="the PNG file to write; a PDF goes beside it")
    args = parser.parse_args()
    draw = FIGURES.get(args.table.stem)
    runs = defaultdict(list)
    for row in tables.read_table(args.table) if draw else []:
        scheme = f": {row['scheme']}" if "scheme" in row else ""
        flags = "".join(f"\n{name}: {row[name]}" for name in FLAG_COLUMNS if row.get(name))
        runs["{dataset}, {model}, {profile} profile, seed {seed}".format(**row) + scheme + flags].append(row)
    if not draw or not runs:
        raise InputError(f"{args.table} is not the table of a figure")
    column_count = 2 if draw is draw_robustness and len(runs) > 1 else 1
    row_count = math.ceil(len(runs) / column_count)
    figure = create_figure(PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * row_count)
    for index, (title, rows) in enumerate(runs.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set_title(title, parse_math=False)
        draw(axes, rows)
    save_figure(figure, args.out)


if __name__ == "__main__":
    console.run_main(main)
