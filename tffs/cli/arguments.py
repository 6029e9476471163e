"""The options and arguments that several commands take."""

import re

import click

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
recursive_option = click.option("-r", "-R", "--recursive", is_flag=True, help="Take folders too.")
keep_option = click.option("-n", "--no-clobber", is_flag=True, help="Fail rather than overwrite.")


def duration(context: click.Context, option: click.Parameter, text: str) -> float:
    if found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd]?)", text.strip().lower()):
        return float(found[1]) * _SECONDS[found[2]]
    raise click.BadParameter(f"{text!r} is not a time such as 90s, 30m, 12h or 7d")
