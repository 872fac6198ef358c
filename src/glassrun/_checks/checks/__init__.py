"""The checks, by family. Each function marked with `@finds` in this folder is found by itself."""
