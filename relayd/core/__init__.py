"""The delivery rule: what is sent, in which order, and what may be confirmed. No I/O."""
