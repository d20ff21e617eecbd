"""Deleting outbox rows once they are delivered and old enough."""
