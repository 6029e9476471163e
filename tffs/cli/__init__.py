"""The `tffs` command: it parses, calls and prints."""

import errno
from typing import Any

import click

from tffs.cli import checkpoints, contents, copies, deletions, listings
from tffs.cli.output import printable


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (OSError, ImportError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # As in `tffs cat ... | head`; click exits quietly.
            raise click.ClickException(printable(str(error))) from error
        except KeyboardInterrupt:
            context.exit(130)


@click.group(
    cls=_Commands,
    commands=[
        *(listings.ls, listings.stat, listings.du),
        *(contents.cat, contents.tail, copies.cp, copies.mv, deletions.rm, deletions.gc),
        *(checkpoints.inspect, checkpoints.verify, checkpoints.convert),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tffs")
def main() -> None:
    """Files and checkpoints on local disk and at gs:// URLs.

    Credentials are Google's defaults. STORAGE_EMULATOR_HOST points it at an emulator instead.
    """
