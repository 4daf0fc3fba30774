"""Runs a study again and again, killing it at random delay_generator, until one run finishes."""

import os
import random
import signal
import sys
import time

from hedgelens import cli
from hedgelens.api.studies import open_study
from hedgelens.backend import decoder
from hedgelens.inference.corpus import Corpus

study, signal_name = sys.argv[1:]
signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it as ignored
Corpus.shard_size = 4
admit = decoder._Decoder.admit


def count_and_admit(self, *arguments):
    print("admitted", flush=True)
    time.sleep(0.01)
    admit(self, *arguments)


decoder._Decoder.admit = count_and_admit
open_study(study, may_compute=False).get_statuses()  # imports everything once, before the forks
sys.argv[1:] = ["run", study]
delay_generator = random.Random(0)
for attempt in range(1, 200):
    if not (child_pid := os.fork()):
        cli.main()
    time.sleep(delay_generator.uniform(0.1, 0.25 + 0.08 * attempt))
    if signal_name != "none":
        os.kill(child_pid, getattr(signal, signal_name))
    if not os.waitpid(child_pid, 0)[1]:
        break
    print("killed", flush=True)
