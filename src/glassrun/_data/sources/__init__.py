"""Users' own files: readers that work in chunks, and the problems made from them."""
