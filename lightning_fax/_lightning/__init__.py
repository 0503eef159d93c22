"""All that we assume about Lightning."""
