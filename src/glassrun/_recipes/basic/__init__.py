"""Dense models for any problem with inputs of a fixed shape, and a problem to try them on."""
