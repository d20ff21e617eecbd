"""One session of the leader: see session.py for the loop, and for which thread may touch what."""
