"""The checks, by family. Each function marked with `@unit` in this folder is found by itself."""
