"""What every command does with its help and its output. `check` on a missing file needs no server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RELAYD = Path(sys.executable).with_name("relayd")
CHECK = ["check", "-c", "missing.yaml"]


def run(args, stdout=subprocess.PIPE):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run([RELAYD, *args], stdout=stdout, stderr=subprocess.PIPE, env=env, text=True)


def test_help_shows_no_type_beside_a_flag():
    assert "  --json             Print JSON.\n" in run(["check", "--help"]).stdout


@pytest.mark.parametrize("args", [CHECK, [*CHECK, "--json"]])
def test_a_closed_pipe_is_quiet(args):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        result = run(args, pipe)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    with Path("/dev/full").open("w") as full:
        result = run(CHECK, full)
    assert result.returncode == 1
    assert result.stderr == "Cannot write the output or a temporary file: No space left on device.\n"
