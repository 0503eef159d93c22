"""The `lightning-fax` command, one file a subcommand."""
