"""The replication stream, the catalog, set-up and the slot state."""
