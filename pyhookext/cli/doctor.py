"""`pyhookext doctor`: what was built, and what each device gets."""

import argparse

from pyhookext.doctor import diagnose

HELP = "show what was built and what each device gets"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    lines, healthy = diagnose()
    for label, text in lines:
        print(f"{label:<10} {text}")
    return 0 if healthy else 1
