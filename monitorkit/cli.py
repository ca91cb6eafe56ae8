"""The `monitorkit` command."""

import argparse
from collections.abc import Sequence

from monitorkit import reference


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="monitorkit", description="Training monitors for Lightning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    listing = commands.add_parser("list", help="show the shipped presets, monitors and stats")
    listing.add_argument("--markdown", action="store_true", help="as the reference page of the docs")
    listing.set_defaults(run=lambda args: print(reference.as_markdown() if args.markdown else reference.as_text()))

    args = parser.parse_args(argv)
    args.run(args)
