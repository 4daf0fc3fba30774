"""Updating `behaviour.json`."""

import json
import os
import subprocess
import sys
from typing import Any

from hedgelens.errors import HedgelensError
from hedgelens.inference.code_keys import BEHAVIOUR_FILE
from hedgelens.locations import PACKAGE_DIRECTORY

_DIGEST_DESCRIPTIONS = {
    "output": "its output changed",
    "source": "code that is keyed by source changed",
}


def compute_table() -> dict[str, Any]:
    """Run the job, and return the table for `behaviour.json`.

    The job runs in a new process, since memoized functions would alter its coverage.

    Raises:
        HedgelensError: If this build is not exact, or the job fails.
    """
    import_paths = filter(None, [str(PACKAGE_DIRECTORY.parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths), "PYTHONHASHSEED": "0"}
    command = [sys.executable, "-P", "-m", "hedgelens.inference.behaviour"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        _, header, traceback = process.stderr.rpartition("Traceback (most recent call last)")
        reason = process.stdout or header + traceback
        raise HedgelensError(f"The behaviour job failed: {reason.strip()}")
    return json.loads(process.stdout)


def update_table() -> dict[str, str]:
    """Run the job and write `behaviour.json`. Return how each changed part has changed."""
    old_parts = json.loads(BEHAVIOUR_FILE.read_bytes()).get("parts", {})
    table = compute_table()
    BEHAVIOUR_FILE.write_text(json.dumps(table, indent=1) + "\n", encoding="utf-8")
    changes = dict.fromkeys(sorted(old_parts.keys() - table["parts"].keys()), "removed")
    for part, digests in table["parts"].items():
        if part not in old_parts:
            changes[part] = "new"
        elif digests != old_parts[part]:
            changes[part] = ", and ".join(
                description
                for name, description in _DIGEST_DESCRIPTIONS.items()
                if digests[name] != old_parts[part][name]
            )
    return changes
