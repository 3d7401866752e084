"""A real daemon that gives a hung drive a second, and looks for absent ones ten times a second."""

from deltafin.daemon.loop import DaemonOptions
from deltafin.daemon.process import run_daemon
from deltafin.daemon.settings import find_home
from deltafin.tiers.drives import drive_set
from deltafin.tiers.system import hung_calls

if __name__ == "__main__":
    hung_calls.HANG_S, drive_set.LOOK_EVERY_S = 1.0, 0.1
    run_daemon(find_home(), DaemonOptions(memory=None))
