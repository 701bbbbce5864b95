"""Lay a table of means out as the paper does, as a LaTeX float that needs booktabs and graphicx.

python -m aowkit.latex out/table2-mean.csv --out out/table2.tex
"""

import itertools
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from aowkit import console, files, tables
from aowkit.console import InputError
from aowkit.rows import CASE_COLUMNS, FLAG_COLUMNS, Row, get_columns

CAPTIONS = {
    "table1": "Dataset statistics, with the density in percent.",
    "table2": "Main results in percent, for a watermark of length 5 that starts at the cold item.",
    "table3": "Recall@1 of the watermark in percent, by its length $n$.",
    "table4": "Utility in percent.",
    "table5": "Validity after distillation, in percent.",
    "table6": "Validity after fine-tuning, in percent, by the data's size in percent of the users.",
    "table7": "Recall@100 in percent of watermarks in other oracles, by the range that their items were drawn from.",
    "students": "Utility in percent of each victim and of its distilled student.",
    "gro": "Utility in percent of victims trained from scratch, and of their distilled students.",
    "survival": "Validity and utility in percent after distillation, by the student's budget.",
    "robustness": "Utility and validity in percent after each attack, and the largest $p$ of any seed.",
}
OMITTED_COLUMNS = {  # the CSV file has these columns, and the paper's layout does not
    "table2": "oracle_validity",
    "table5": "utility",
    "table6": "utility",
    "table7": "metric",
    "robustness": "probes|hits|detected",
}
HEADINGS = {  # each is a group and a name; others are split at their last _
    "avg_length": ("", "Avg. length"),
    **{column: ("", column.replace("_", " ").capitalize()) for column in FLAG_COLUMNS},
    "data_size": ("", "Data size"),
    "n": ("", "$n$"),
    "distilled_validity_R@10": ("Validity (R@10) after", "Distillation"),
    "finetuned_validity_R@10": ("Validity (R@10) after", "Fine-tuning"),
    **{f"{name}_R@10": ("Utility (R@10)", name[0].upper() + name[1:]) for name in ("oracle", "GRO", "AOW", "control")},
}
DISPLAY_NAMES = {"ml-100k": "ML-100K", "ml-1m": "ML-1M", "ml-20m": "ML-20M", "steam": "Steam", "beauty": "Beauty"}
DISPLAY_NAMES |= {"bert4rec": "BERT4Rec", "sasrec": "SASRec", "synthetic": "Synthetic data"}
CAPTION_FORMATS = {"dataset": "{}", "model": "{}", "profile": "{} profile", "seen_items": "seen items {}"}
CAPTION_FORMATS |= {column: column.replace("_", " ") + " {}" for column in FLAG_COLUMNS}
ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}"} | {character: "\\" + character for character in "&%$#_{}"}
MAX_ROWS = 32  # in one float, or it would not fit a page
MAX_NARROW_COLUMNS = 4  # of figures; so many fit one column of text
MIN_DENSE_COLUMNS = 8  # so many need smaller type
FLOAT_TEMPLATE = r"""\begin{{{kind}}}
\caption{{{caption}}}
\centering{size}
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{%
\begin{{tabular}}{{{alignment}}}
\toprule
{heading}
{body}
\bottomrule
\end{{tabular}}}}
\end{{{kind}}}
"""


def escape_text(text: str) -> str:
    escaped = "".join(ESCAPES.get(character, character) for character in DISPLAY_NAMES.get(text, text))
    return re.sub("-(?=-)", "-{}", escaped)  # or TeX would set a flag's two hyphens as a dash


def get_heading(name: str) -> tuple[str, str]:
    if name in HEADINGS:
        return HEADINGS[name]
    if name.startswith("n="):
        return "$n$", name.removeprefix("n=")
    if name.startswith("p@"):
        return "$p$ from lists of", name.removeprefix("p@")
    group, _, subheading = name.rpartition("_")
    return escape_text(group[:1].upper() + group[1:].replace("_", " ")), escape_text(
        subheading[0].upper() + subheading[1:]
    )


def format_heading(names: list[str]) -> str:
    groups, subheadings = zip(*map(get_heading, names), strict=True)
    spans, rules = [], []
    first_column = 1
    for group, members in itertools.groupby(groups):
        count = len(list(members))
        spans.append(rf"\multicolumn{{{count}}}{{c}}{{{group}}}")
        rules += [rf"\cmidrule(lr){{{first_column}-{first_column + count - 1}}}"] if group else []
        first_column += count
    group_line = " & ".join(spans) + " \\\\\n" + "".join(rules) + "\n" if rules else ""
    return group_line + " & ".join(subheadings) + r" \\"


def format_figure(row: Row, name: str) -> str:
    if not row[name]:
        return "--"
    if name.startswith("p@"):
        exponent = math.ceil(Decimal(row[name]).log10())
        return rf"$\le 10^{{{exponent}}}$" if exponent < -1 else f"{float(row[name]):.2g}"
    if name in ("users", "items"):
        return f"{float(row[name]):,.0f}"
    deviation = float(row.get(f"{name}_sd") or 0)
    return row[name] + (rf"{{\tiny$\pm${float(f'{deviation:.2g}'):g}}}" if deviation else "")


def iter_body_lines(rows: list[Row], labels: list[str], measures: list[str]) -> Iterator[str]:
    """A label is written where it changes, and a rule separates the groups of the first one."""
    is_grouped = len(labels) > 1 and len({row[labels[0]] for row in rows}) <= len(rows) / 2
    for previous_row, row in zip([{}, *rows], rows, strict=False):
        repeated_count = len(list(itertools.takewhile(lambda name: row[name] == previous_row.get(name), labels)))  # noqa: B023
        if not previous_row or (is_grouped and not repeated_count):
            yield r"\midrule"
        cells = (
            [""] * repeated_count
            + [escape_text(row[name]) for name in labels[repeated_count:]]
            + [format_figure(row, name) for name in measures]
        )
        yield "{}" + " & ".join(cells) + r" \\"  # {} keeps the line above from reading a [ or a *


def format_floats(name: str, rows: list[Row]) -> str:
    conditions = (*CAPTION_FORMATS, "seeds")
    constant_columns = [
        column for column in conditions if {row.get(column) for row in rows} == {rows[0].get(column, "")}
    ]
    omitted_pattern = re.compile(".*_sd$|" + OMITTED_COLUMNS.get(name, "$"))
    shown_columns = [
        column for column in get_columns(rows) if column not in constant_columns and not omitted_pattern.match(column)
    ]
    labels = [column for column in shown_columns if column in (*conditions, *CASE_COLUMNS)]
    measures = [column for column in shown_columns if column not in labels]
    groups = [get_heading(column)[0] for column in measures]
    measures.sort(key=lambda column: (column.startswith("p@"), groups.index(get_heading(column)[0])))
    outer_labels = [label for label in labels if label != "seeds"][
        :-1
    ]  # rows that differ only in the last stay together
    outer_values = [[row[label] for label in outer_labels] for row in rows]
    rows = sorted(rows, key=lambda row: outer_values.index([row[label] for label in outer_labels]))

    conditions_text = [
        template.format(escape_text(rows[0][column]))
        for column, template in CAPTION_FORMATS.items()
        if column in constant_columns
    ]
    count = f"{rows[0]['seeds']} seeds" if "seeds" in constant_columns else "the seeds"
    seeds = "One seed." if count == "1 seeds" else f"Mean of {count}, $\\pm$ any standard deviation."
    caption = " ".join([CAPTIONS.get(name, escape_text(name.title()) + "."), ", ".join(conditions_text) + ".", seeds])
    layout = {
        "kind": "table" if len(measures) <= MAX_NARROW_COLUMNS else "table*",
        "size": r"\footnotesize\setlength{\tabcolsep}{3pt}" if len(measures) >= MIN_DENSE_COLUMNS else r"\small",
        "alignment": "l" * len(labels) + "r" * len(measures),
        "heading": format_heading(labels + measures),
    }
    pages = [rows[start : start + MAX_ROWS] for start in range(0, len(rows), MAX_ROWS)]
    return "\n".join(
        FLOAT_TEMPLATE.format(
            **layout,
            caption=caption + " Continued." * bool(number),
            body="\n".join(iter_body_lines(page, labels, measures)),
        )
        for number, page in enumerate(pages)
    )


def main() -> None:
    parser = console.create_parser(__doc__)
    parser.add_argument("table", type=Path, help="a NAME-mean.csv file that make wrote")
    parser.add_argument("--out", required=True, help="the .tex file to write")
    args = parser.parse_args()
    rows = tables.read_table(args.table)
    if not rows or "seeds" not in rows[0]:
        raise InputError(f"{args.table} is not a table of means")
    files.write_text(args.out, format_floats(args.table.stem.removesuffix("-mean"), rows))


if __name__ == "__main__":
    console.run_main(main)
