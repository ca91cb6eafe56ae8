"""The `monitorkit` command. Each subcommand imports what it needs, so that none waits for another's libraries."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from monitorkit import reference
from monitorkit.messages import abandon

_DIR = "a launch's folder, or a folder above it, whose latest launch is read"


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"monitorkit: {message}", file=sys.stderr)
            args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        abandon(sys.stdout)
    except (OSError, ValueError) as error:
        sys.exit(f"monitorkit: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="monitorkit", description="Training monitors for Lightning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    listing = commands.add_parser("list", help="show the shipped presets, monitors and stats")
    listing.add_argument("--markdown", action="store_true", help="as the reference page of the docs")
    listing.set_defaults(run=_list)

    explain = commands.add_parser("explain", help="say where a run's incidents began")
    explain.add_argument("dir", type=Path, metavar="DIR", help=_DIR)
    explain.add_argument("--json", action="store_true", help="as a list of objects")
    explain.set_defaults(run=_explain)

    report = commands.add_parser("report", help="draw one or more runs on a page that works offline")
    report.add_argument("dirs", type=Path, nargs="+", metavar="DIR", help=_DIR)
    report.add_argument("-o", "--output", type=Path, default="report.html", metavar="FILE", help="default: report.html")
    report.set_defaults(run=_report)

    export = commands.add_parser("export", help="write a run's values as CSV")
    export.add_argument("dir", type=Path, metavar="DIR", help=_DIR)
    export.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: stdout")
    export.set_defaults(run=_export)
    return parser


def _list(args: argparse.Namespace) -> None:
    print(reference.as_markdown() if args.markdown else reference.as_text())


def _explain(args: argparse.Namespace) -> None:
    from monitorkit.report.explain import explain

    print(explain(args.dir, as_json=args.json))


def _report(args: argparse.Namespace) -> None:
    from monitorkit.report.page import write_report

    write_report(args.dirs, args.output)
    print(f"Report:   {args.output.absolute()}")


def _export(args: argparse.Namespace) -> None:
    from monitorkit.report.export import export

    export(args.dir, args.output)
