"""The `leafscout` command.

A subcommand is a module in the `leafscout.commands` entry-point group, with `add_arguments(parser)` and
`run(args) -> int`. Its docstring is its help. Only the one that is called gets loaded.
"""

import argparse
import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import distribution

from calibration.errors import LeafscoutError


@contextmanager
def quick_imports() -> Iterator[None]:
    """Spares the garbage collector from searching what imports make, all of which stays."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="leafscout", description="Crop-disease detection at the edge.")
    installed = distribution("leafscout")
    parser.add_argument("--version", action="version", version=installed.version)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    commands = installed.entry_points.select(group="leafscout.commands")
    for entry in [entry for entry in commands if entry.name in argv[:1]] or commands:
        module = entry.load()
        command = subparsers.add_parser(
            entry.name, help=module.__doc__.splitlines()[0], description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    for package in ("calibration", "engines", "edge", "benchmarks"):
        logging.getLogger(package).setLevel(logging.INFO)


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    # Or pydantic would read the metadata of every installed package, in search of plug-ins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    with quick_imports():
        args = _parser(argv).parse_args(argv)
    _log_to_stderr()
    try:
        return args.run(args)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again while flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (LeafscoutError, OSError) as error:
        print(f"leafscout: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
