"""Sending the rows that an outbox had before it joined."""
