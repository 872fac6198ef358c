"""Folders of pictures as a problem."""
