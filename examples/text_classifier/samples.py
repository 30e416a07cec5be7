"""Tokenize the sentences of a table into samples for Octile.

The table is tab-separated, with a header, a column `sentence` and optionally a column `label`.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import transformers

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        # GLUE's sentences hold quotation marks that quote nothing.
        reader = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE, restval="")
        reader.fieldnames = [title.strip().lower() for title in reader.fieldnames or []]
        rows = []
        for row in reader:
            if not row.get("label", "0").strip().isdecimal():
                raise SystemExit(f"Cannot read '{path}': line {reader.line_num} needs a class number as its label.")
            rows.append(row)
    if not rows or "sentence" not in rows[0]:
        raise SystemExit(f"Cannot read '{path}': it needs tab-separated rows under a header with a column 'sentence'.")
    return rows


def write_samples(name: str, table: Path, output: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def save(rows: list[dict[str, str]], path: Path) -> None:
        tokens = tokenizer([row["sentence"] for row in rows], padding=True, truncation=True, return_tensors="np")
        labels = {"labels": np.array([int(row["label"]) for row in rows])} if "label" in rows[0] else {}
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, allow_pickle=False, **tokens, **labels)

    rows = read_table(table)
    if output.suffix == ".npz":
        save(rows, output)
    else:
        for number, row in enumerate(rows):
            save([row], output / f"{number}.npz")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument(
        "output", type=Path, help="a folder, for a file of each sentence at its own length; or an .npz file, to pad all"
    )
    parser.add_argument("--model", default=MODEL, help="whose tokenizer to use; default: %(default)s")
    args = parser.parse_args()
    write_samples(args.model, args.table, args.output)


if __name__ == "__main__":
    main()
