"""The `wsadam` command."""
