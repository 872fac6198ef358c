"""Text: vocabularies, the kinds of text problem, their tasks, and decoding."""
