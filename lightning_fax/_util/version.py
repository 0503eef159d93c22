"""The version of the package, which a saved rule records."""

VERSION = "0.4.0"
