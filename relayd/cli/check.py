"""`relayd check`."""

from collections import Counter
from textwrap import indent

import typer

from relayd.cli.options import AsJson, Config
from relayd.cli.terminal import print_json, printable


def check(config: Config = None, as_json: AsJson = False) -> None:
    """Examine the config, Postgres and Kafka, and print each finding with its fix. Changes nothing."""
    from relayd.check.command import examine
    from relayd.check.findings import Findings
    from relayd.settings.loading import load_settings
    from relayd.telemetry.logs import configure_logs

    findings = Findings("config")
    with findings.noting_faults():
        settings = load_settings(config)
        quiet = settings.log.model_copy(update={"level": "error"})  # client errors are shown as findings
        configure_logs(settings.log if settings.log.level == "debug" else quiet, for_person=True)
        findings.extend(examine(settings))
    levels = Counter(finding.level for finding in findings)
    if as_json:
        print_json({"ok": not levels["error"], "findings": [finding._asdict() for finding in findings]})
    else:
        for finding in sorted(findings, key=lambda finding: ("ok", "warning", "error").index(finding.level)):
            print(f"{finding.level:9}{finding.area:10}{printable(finding.message, keep=chr(10))}")
            if finding.fix:
                print(indent(printable(finding.fix, keep="\n"), " " * 21))
        print(f"\nErrors: {levels['error']}. Warnings: {levels['warning']}.")
    if levels["error"]:
        raise typer.Exit(2 if any(finding.area == "config" for finding in findings) else 1)
