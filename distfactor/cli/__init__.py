"""The `distfactor` command. Slow imports are deferred until a subcommand is selected."""

import atexit
import gc
import sys
from importlib import import_module

import click
from click.shell_completion import CompletionItem

from .. import __version__
from .registry import COMMANDS


class _LazyCommandGroup(click.Group):
    """A group that lists its commands from the registry, and imports only the one that is invoked."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and build the command `cmd_name`, or return None if there is no such command."""
        entry = COMMANDS.get(cmd_name)
        if entry is None:
            return None
        module_name, builder_name = entry.builder.split(":")
        build_command = getattr(import_module(f".{module_name}", __name__), builder_name)
        return build_command(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the list of commands for `--help`, without building them."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Complete `incomplete` from the registry. Click's default would import every command on each key press."""
        if incomplete.startswith("-"):
            return click.Command.shell_complete(self, ctx, incomplete)
        return [
            CompletionItem(name, help=entry.summary) for name, entry in COMMANDS.items() if name.startswith(incomplete)
        ]


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="distfactor")
def cli() -> None:
    """Find factors and communities in graphs that exceed the memory of one machine.

    \b
    For Tab completion in Bash (likewise zsh_source and fish_source):
    eval "$(_DISTFACTOR_COMPLETE=bash_source distfactor)"
    """


def main() -> None:
    """Run the command line, and exit with its exit code."""
    # Imports allocate on the order of 10⁵ long-lived objects, so a garbage collection during imports or at exit
    # would traverse them and free almost none.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    sys.exit(cli(prog_name="distfactor"))
