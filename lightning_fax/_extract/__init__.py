"""The only code that runs a user's model over a loader. It also installs a head."""
