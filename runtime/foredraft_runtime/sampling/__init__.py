"""Turns a row of logits into a token."""
