"""Run a script as on an unusual machine: python odd_machine.py SCRIPT FLAGS

CLOCK_ERROR  its clock is so many seconds ahead, and no other machine sees its processes
WATCHDOG     JSON with other limits for the watchdog
"""

import json
import os
import runpy
import socket
import sys
import time

from common.run.machine import watchdog

if error := os.environ.get("CLOCK_ERROR"):
    true_time = time.time
    time.time = lambda: true_time() + float(error)
    socket.gethostname = lambda: f"far{error}"
vars(watchdog).update(json.loads(os.environ.get("WATCHDOG", "{}")))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
