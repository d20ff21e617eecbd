"""Storing events that cannot be sent, and redriving them."""
