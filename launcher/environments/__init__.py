"""The conda environments that jobs run in: their files, building them, and looking into them."""

from pathlib import Path

BUILD_SCRIPT = Path(__file__).with_name("build.sh")
ACTIONS = ("create", "update", "list", "check")
