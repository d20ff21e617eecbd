"""A throwaway Postgres on a loopback port, ready for logical replication."""

import os
import pwd
import shutil
import signal
import tempfile
from pathlib import Path

import psycopg

from dev.certificates import Certificates
from dev.processes import HOST, Server, Throwaway, free_port, wait_until
from dev.programs import default_postgres_major, postgres_bin, run

SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "wal_level": "logical",
    "max_connections": 300,
    "max_replication_slots": 100,
    "max_wal_senders": 100,
    "fsync": "off",  # the machine stays up, so even a crashed server loses nothing
}
STANDBY_SLOT = "standby"


def _account():
    """Postgres refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres(Throwaway):
    """Use it in a `with` block, or call `start` and later `destroy`.

    The superuser `postgres` needs no password. Nor do other roles, unless lines in `hba` say so.
    """

    def __init__(self, version=None, *, settings=None, tls=False, hba=()):
        self.version = version or default_postgres_major()
        self.bin = postgres_bin(self.version)
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="relayd-postgres-"))
        self.data = self.directory / "data"
        self.log = self.directory / "postgres.log"
        self.settings = SETTINGS | (settings or {})
        self.hba = [*hba, "host all all 127.0.0.1/32 trust", "host replication all 127.0.0.1/32 trust"]
        self.server = None
        self.certificates = Certificates(self.directory / "tls") if tls else None
        if self.certificates:
            self.settings |= {
                "ssl": "on",
                "ssl_ca_file": self.certificates.ca,
                "ssl_cert_file": self.certificates.server_cert,
                "ssl_key_file": self.certificates.server_key,
            }
        if account := _account():
            for path in [self.directory, *self.directory.glob("tls/server.*")]:
                os.chown(path, account["user"], account["group"])

    @property
    def running(self):
        return bool(self.server and self.server.running)

    def dsn(self, database="postgres", user="postgres"):
        return f"postgresql://{user}@{HOST}:{self.port}/{database}"

    def connect(self, database="postgres", **options):
        return psycopg.connect(self.dsn(database), **{"autocommit": True} | options)

    def sql(self, query, params=None, database="postgres"):
        """Run a statement on a connection of its own, and return its rows, if it has any."""
        with self.connect(database) as connection:
            cursor = connection.execute(query, params)
            return cursor.fetchall() if cursor.description else None

    def tool(self, name, *arguments):
        """Run one of the server's programs as the server's user."""
        return run([self.bin / name, *arguments], cwd=self.directory, **_account())

    def start(self):
        if not self.data.exists():
            self.tool("initdb", "-D", self.data, "-U", "postgres", "-E", "UTF8", "--locale=C", "--no-sync")
        # In the file, not on the command line, so that ALTER SYSTEM can override them.
        lines = [f"{name} = '{value}'\n" for name, value in (self.settings | {"port": self.port}).items()]
        (self.data / "postgresql.conf").write_text("".join(lines))
        (self.data / "pg_hba.conf").write_text("\n".join(self.hba) + "\n")
        command = [self.bin / "postgres", "-D", self.data]
        self.server = Server(command, self.log, cwd=self.directory, **_account())
        self.server.wait_until_ready(self._accepts_connections)
        return self

    def _accepts_connections(self):
        try:
            return self.sql("SELECT 1")
        except psycopg.OperationalError:
            return False

    def stop(self, timeout=90):
        """A clean ("fast") shutdown."""
        self.server.stop(signal.SIGINT, timeout)

    def crash(self):
        """Stop at once with no checkpoint, so that the next start recovers from the WAL."""
        self.server.stop(signal.SIGQUIT)

    def restart(self):
        self.stop()
        self.start()

    def snapshot(self):
        """Copy the data directory, as a disk snapshot would. Returns a function that puts the copy back."""
        copy = self.directory / "snapshot"
        self.stop()
        run(["cp", "-a", self.data, copy])
        self.start()

        def restore():
            self.stop()
            shutil.rmtree(self.data)
            copy.rename(self.data)
            self.start()

        return restore

    def clone(self):
        """A server, not yet started, on a copy of this one's data directory: same system id, timeline and slots."""
        clone = Postgres(self.version, settings=self.settings)
        self.stop()
        run(["cp", "-a", self.data, clone.data])
        self.start()
        return clone

    def destroy(self):
        if self.server:
            self.crash()
        shutil.rmtree(self.directory, ignore_errors=True)

    def configure(self, **settings):
        """Change settings that need no restart. None restores the value that the server started with."""
        for name, value in settings.items():
            self.sql(f"ALTER SYSTEM SET {name} = " + ("DEFAULT" if value is None else f"'{value}'"))
        loaded = self.sql("SELECT pg_conf_load_time()")
        self.sql("SELECT pg_reload_conf()")
        wait_until(lambda: self.sql("SELECT pg_conf_load_time()") != loaded, "Postgres to reload")

    def standby(self, *, port=None, hold_back_slots=True):
        """A streaming standby of this server, not yet started.

        From Postgres 17 it synchronises failover slots and, with `hold_back_slots`, their readers
        get nothing that the standby lacks.
        """
        standby = Postgres(self.version, settings=self.settings)
        standby.port = port or standby.port
        slot = f"{STANDBY_SLOT}_{standby.port}"
        copy = ["-d", self.dsn(), "-D", standby.data, "--checkpoint=fast", "--no-sync"]
        standby.tool("pg_basebackup", *copy, "--create-slot", f"--slot={slot}")
        (standby.data / "standby.signal").touch()
        (standby.data / "postgresql.auto.conf").write_text("")
        standby.settings |= {
            "primary_conninfo": f"host={HOST} port={self.port} user=postgres dbname=postgres",
            "primary_slot_name": slot,
            "hot_standby_feedback": "on",
            "wal_receiver_status_interval": "1s",
        }
        if self.version >= 17:
            standby.settings["sync_replication_slots"] = "on"
            if hold_back_slots:
                self.configure(synchronized_standby_slots=slot)
        return standby

    def wait_until_synced(self, slot, primary):
        """Wait until this standby's copy of a logical slot would survive promotion."""
        usable = "slot_name = %s AND synced AND NOT temporary AND invalidation_reason IS NULL"

        def synced():
            primary.sql("SELECT pg_log_standby_snapshot()")  # lets the slot's xmin catch up with the standby
            self.sql("SELECT pg_reload_conf()")  # wakes the sync worker, which naps for up to 30 s
            return self.sql(f"SELECT 1 FROM pg_replication_slots WHERE {usable}", [slot])

        wait_until(synced, f"the standby to synchronise slot {slot}", interval=0.2)

    def promote(self):
        self.sql("SELECT pg_promote()")
