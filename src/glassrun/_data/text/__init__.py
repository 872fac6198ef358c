"""Text as data: lines, vocabularies and the two kinds of text problem."""
