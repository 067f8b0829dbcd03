"""What a command tells the user on the way. It goes to standard error, apart from any result."""

import click


def say(text: object) -> None:
    click.echo(text, err=True)


def note(subject: object, text: str) -> None:
    """Says how the data are read, or what a log holds."""
    say(f"{subject}: {text}.")


def explain_table() -> None:
    """Follows a table of runs."""
    say("ACR is the average certified radius. Shares of inputs are in percent.")


def flag_of(name: str) -> str:
    """How an option of Python is written on the command line."""
    return "--" + name.replace("_", "-")
