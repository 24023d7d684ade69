"""Measures mirgen beside its peers and the card's limits, and prints Markdown tables."""

import argparse
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks import report
from benchmarks.publishing import SUITES, publish
from benchmarks.results import Results, load
from benchmarks.selection import Selection

_SAVED = "performance.json"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; or all")
    parser.add_argument(
        "--only", action="append", metavar="TEXT", help="cases with this in their name; may repeat"
    )
    parser.add_argument("--no-peers", action="store_true", help="time mirgen alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument(
        "--publish",
        type=Path,
        metavar="FOLDER",
        help="rewrite the results in the performance pages there, with their JSON and charts",
    )
    parser.add_argument(
        "--from",
        dest="saved",
        type=Path,
        metavar="FILE",
        help="report the JSON of an earlier run, which needs neither a GPU nor PyTorch",
    )
    arguments = parser.parse_args()
    for suite in arguments.suites:
        if suite not in SUITES:
            parser.error(f"there is no suite {suite!r}; choose from {', '.join(SUITES)}")
    if arguments.saved and (arguments.suites or arguments.only or arguments.no_peers):
        parser.error("--from reports a whole run, so it takes no suite, --only or --no-peers")
    if arguments.publish and arguments.publish.is_file():
        parser.error(f"--publish takes a folder, and {arguments.publish} is a file")
    return arguments


def require_whole(folder: Path | None, suites: Iterable[str]) -> None:
    """The pages of a folder share one run, which a part of another cannot replace."""
    if not folder or not (saved := folder / _SAVED).exists():
        return
    if lost := ", ".join(sorted({one.suite for one in read(saved).tables} - set(suites))):
        sys.exit(f"{saved} also holds {lost}; run those too, or publish to another folder.")


def measure(arguments: argparse.Namespace, files: list[Path]) -> Results:
    if importlib.util.find_spec("torch") is None:
        sys.exit("Measuring needs PyTorch and a GPU. Only --from works without them.")
    # Only here, since it imports PyTorch.
    from benchmarks.running import run

    suites = arguments.suites or SUITES
    require_whole(arguments.publish, suites)
    selection = Selection(
        tuple(suite for suite in suites if suite != "host"),
        tuple(arguments.only or [""]),
        peers=not arguments.no_peers,
    )
    return run(selection, "host" in suites, files)


def read(saved: Path) -> Results:
    try:
        results = load(saved)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(f"Cannot read the results in {saved}: {error}")
    if not results.tables:
        sys.exit(f"{saved} lists no tables; measure again.")
    return results


def recall(arguments: argparse.Namespace, files: list[Path]) -> Results:
    results = read(arguments.saved)
    require_whole(arguments.publish, (one.suite for one in results.tables))
    for file in files:
        results.save(file)
    print(*report.all_lines(results), sep="\n")
    return results


def main() -> None:
    arguments = parse_arguments()
    folder = arguments.publish
    files = [file for file in (arguments.json, folder and folder / _SAVED) if file]
    results = recall(arguments, files) if arguments.saved else measure(arguments, files)
    if not results.rows:
        sys.exit("No case was selected.")
    if folder:
        try:
            publish(results, folder)
        except ImportError:
            sys.exit(
                "The pages and the JSON are written, but a chart needs matplotlib. Where that is "
                f"installed, run: python -m benchmarks --from {files[-1]} --publish {folder}"
            )
    sys.exit(any(row.failures for row in results.rows))


if __name__ == "__main__":
    main()
