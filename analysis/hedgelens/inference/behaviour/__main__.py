"""Run the job, and print its table as JSON."""

import json
import sys

from hedgelens.errors import HedgelensError
from hedgelens.inference.behaviour.job import run_job

try:
    print(json.dumps(run_job()))
except HedgelensError as error:
    print(error)
    sys.exit(1)
