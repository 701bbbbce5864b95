"""Plot the loss and the validation scores of several training runs.

python -m aowkit.curves a.pt b.pt --out curves.png
"""

import os
from pathlib import Path

from aowkit import console, figures, tables
from aowkit.console import InputError

METRICS_SUFFIX = ".metrics.csv"
Y_LABELS = {
    "loss": "Training loss",
    "validation_ndcg@10": "Validation NDCG@10",
    "watermark_ndcg@10": "Watermark NDCG@10",
}
PANEL_INCHES = (5, 4)
LEGEND_LINE_INCHES = 0.22


def get_run_labels(paths: list[Path]) -> list[str]:
    """Each path, without the directory that all of them share."""
    common_directory = os.path.commonpath([path.resolve().parent for path in paths])
    return [os.path.relpath(path.resolve(), common_directory).removesuffix(METRICS_SUFFIX) for path in paths]


def main() -> None:
    parser = console.create_parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="MODEL", help=f"checkpoints, or their {METRICS_SUFFIX} files")
    parser.add_argument("--out", required=True, help="the PNG file to write; a PDF goes beside it")
    args = parser.parse_args()
    paths = [Path(run.removesuffix(METRICS_SUFFIX) + METRICS_SUFFIX) for run in args.runs]
    runs = [tables.read_table(path) for path in paths]
    for path, rows in zip(paths, runs, strict=True):
        if not rows or not {"step", "loss"} <= rows[0].keys():
            raise InputError(f"{path} is not the metrics file of a training run")

    columns = [column for column in Y_LABELS if any(column in rows[0] for rows in runs)]
    figure = figures.create_figure(PANEL_INCHES[0] * len(columns), PANEL_INCHES[1] + LEGEND_LINE_INCHES * len(runs))
    for panel_number, column in enumerate(columns, 1):
        axes = figure.add_subplot(1, len(columns), panel_number, xlabel="Step", ylabel=Y_LABELS[column])
        for run_index, rows in enumerate(runs):
            measured_rows = [row for row in rows if row.get(column)]
            steps = figures.get_values(measured_rows, "step")
            axes.plot(steps, figures.get_values(measured_rows, column), ".-", color=f"C{run_index}")
    legend = figure.legend(figure.axes[0].lines, get_run_labels(paths), loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figures.save_figure(figure, args.out)


if __name__ == "__main__":
    console.run_main(main)
