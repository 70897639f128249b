"""Drafters, the controller that sizes their drafts, and verification."""
