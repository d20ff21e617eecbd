"""The process: its threads and signals, leader election, and putting a session together."""
