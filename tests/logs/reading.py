from pathlib import Path

from surefoot._logs import check_runs, read_runs


def read_curve(path, **options):
    """Return the only run in a log."""
    [curve] = read_runs(path, **options)
    return curve


def written(lines):
    Path("train.log").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return Path("train.log")


def verdicts(lines, **options):
    return check_runs(read_runs(written(lines), **options))
