"""Logs go to stderr: JSON lines, or text for a person at a terminal."""

import sys

import structlog
from structlog.typing import Processor

from relayd.settings.model import LogSettings


def configure_logs(settings: LogSettings, *, for_person: bool = False) -> None:
    terminal = sys.stderr.isatty()
    text = settings.format == "text" or (settings.format == "auto" and (terminal or for_person))
    # A traceback is rendered without local variables, which would show payloads. Values are quoted and
    # escaped, so that row data cannot control a terminal.
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(
            colors=terminal, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
        if text
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *([] if text else [structlog.processors.format_exc_info]),
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
