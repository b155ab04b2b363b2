"""The `gemmsmith` command."""

from gemmsmith.cli.commands import main

__all__ = ["main"]
