"""Conversations and pairs, on which a pretrained model is tuned."""
