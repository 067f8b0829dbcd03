"""The command line: a thin layer over the library.

Each command has a file, which turns its options into calls of the public functions. `main` runs
one, and shows a warning or a user's mistake as a single line with no traceback.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from smoothjax._backend.memory import OutOfMemory
from smoothjax._cli import compiled
from smoothjax._cli.auditing import audit_command
from smoothjax._cli.certifying import certify_command, estimate_command
from smoothjax._cli.check import check_command
from smoothjax._cli.demo import demo_command
from smoothjax._cli.logs import merge_command, report_command
from smoothjax._cli.telling import say
from smoothjax._cli.train import train_command
from smoothjax._version import __version__

_MISTAKES = (FloatingPointError, ImportError, MemoryError, OSError, TypeError, ValueError)
_INTERRUPTED = 130  # The status that a shell gives a command which Ctrl-C ended.


@click.group(
    commands=[
        demo_command,
        train_command,
        certify_command,
        estimate_command,
        merge_command,
        report_command,
        audit_command,
        check_command,
    ],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def smoothjax() -> None:
    """Randomized smoothing in JAX: train for a certified radius, certify it, and report."""
    # JAX would take three quarters of a GPU at once, and leave little to a PyTorch model.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    compiled.use_cache()


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. Each warning or mistake is one line."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        # This one must reach `_show_warning` whatever the user's filters are.
        warnings.filterwarnings("default", compiled.UNREADABLE_ENTRY)
        try:
            smoothjax(arguments, "smoothjax", standalone_mode=False)
        except click.exceptions.NoArgsIsHelpError as error:
            click.echo(error.format_message())
        except click.ClickException as error:
            _fail(error.format_message(), error.exit_code)
        except click.Abort:
            _fail(
                "Interrupted. The same `train`, `certify` or `estimate` command resumes.",
                _INTERRUPTED,
            )
        except (*_MISTAKES, OutOfMemory) as error:
            _fail(error, 1)


def _show_warning(message: object, *_: object, **__: object) -> None:
    if not compiled.mend_cache(str(message)):
        _say_in_one_line("Warning", message)


def _say_in_one_line(kind: str, message: object) -> None:
    say(f"{kind}: {' '.join(str(message).split())}")


def _fail(message: object, status: int) -> NoReturn:
    _say_in_one_line("Error", message)
    sys.exit(status)
