"""The `tffs` command."""
