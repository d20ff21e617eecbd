"""`relayd run`."""

import os

from relayd.cli.options import Config


def run(config: Config = None) -> None:
    """Relay events until stopped. Sets up the database first if it has to."""
    from relayd.daemon.main import Daemon
    from relayd.settings.loading import load_settings
    from relayd.telemetry.logs import configure_logs

    settings = load_settings(config)
    configure_logs(settings.log)
    os._exit(Daemon(settings, config).run())
