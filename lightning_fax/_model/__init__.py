"""The only code that runs a user's model, finds its head or installs one."""
