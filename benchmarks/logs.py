"""Times `surefoot check` on long logs in each format, and the detector by itself."""

import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmarks.timing import print_ratios, print_table, take_turns
from surefoot._detect import Detector

ROWS = 1_000_000
ROUNDS = 3

PLAIN_READ = "import csv, sys; rows = csv.reader(open(sys.argv[1])); next(rows); [list(map(float, r)) for r in rows]"


def healthy_rows(count: int) -> list[dict[str, float]]:
    noise = random.Random(0)
    return [
        {
            "step": step,
            "loss": 2 + 9 / (1 + step / 100) ** 0.5 + noise.gauss(0, 0.03),
            "grad_norm": noise.lognormvariate(0, 0.2),
            "lr": 3e-4,
        }
        for step in range(count)
    ]


def write_csv(path: Path, rows: list[dict[str, float]]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_other_formats(folder: Path, rows: list[dict[str, float]]) -> dict[str, Path]:
    lines, state, events = (folder / name for name in ("log.jsonl", "state.json", "events.out.tfevents.0"))
    lines.write_text("".join(json.dumps(row) + "\n" for row in rows))
    state.write_text(json.dumps({"log_history": rows}, indent=2))
    with events.open("wb") as file:
        writer = RecordWriter(file)
        for row in rows:
            summary = {"value": [{"tag": "loss", "simple_value": row["loss"]}]}
            writer.write(Event(step=row["step"], summary=summary).SerializeToString())
    console = folder / "train.log"
    console.write_text("".join("iter {step}: loss {loss:.4f}, time 35.1ms\n".format(**row) for row in rows))
    return {
        "console output": console,
        "JSON Lines": lines,
        "trainer_state.json": state,
        "TensorBoard (loss only)": events,
    }


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def main() -> None:
    rows = healthy_rows(ROWS)
    check = partial(python, "-m", "surefoot", "check")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tables = {n: write_csv(folder / f"{n}.csv", rows[:n]) for n in (ROWS // 4, ROWS // 2, ROWS)}
        rivals = {"csv.reader and float": partial(python, "-c", PLAIN_READ, tables[ROWS])}
        for form, path in ({"CSV": tables[ROWS]} | write_other_formats(folder, rows)).items():
            rivals[f"check, {form}"] = partial(check, path)
        seconds = take_turns(rivals, rounds=ROUNDS, warm_up=0)
        print_ratios(f"A log of {ROWS:,} rows, whole process", seconds, against="csv.reader and float")

        rivals = {f"{count:,} rows": partial(check, path) for count, path in tables.items()}
        print_ratios(
            "Growth of check on CSV",
            take_turns(rivals, rounds=ROUNDS, warm_up=0),
            against=f"{ROWS // 4:,} rows",
        )

    columns = [[row[name] for row in rows] for name in ("step", "loss", "grad_norm")]
    seconds = take_turns({"update": lambda: deque(map(Detector().update, *columns), 0)}, rounds=ROUNDS)
    each = statistics.median(seconds["update"]) / ROWS * 1e6
    print_table("The detector", ("", "microseconds"), [("one update", f"{each:.2f}")])


if __name__ == "__main__":
    main()
