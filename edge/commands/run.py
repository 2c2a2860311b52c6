"""Run the daemon: frames from cameras or files in, MQTT alerts out."""

import argparse
import logging
import os
import signal
import sys
import traceback

from calibration.errors import LeafscoutError
from edge.commands.options import add_config_arguments, config_from
from edge.main import quick_imports

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Until the daemon runs there is nothing to save.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with quick_imports():
        config = config_from(args)
        from edge.daemon import Daemon

    daemon = Daemon(config)
    # Under nohup a hang-up is ignored, and must stay so.
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    for number in (signal.SIGTERM, signal.SIGINT, *hangup):
        signal.signal(number, lambda *_: daemon.stop())
    try:
        status = daemon.run()
    except Exception as error:
        if not daemon.stuck:
            raise
        log.error("leafscout: %s", error if isinstance(error, LeafscoutError) else traceback.format_exc())
        status = 1
    if daemon.stuck:
        sys.stderr.flush()
        os._exit(status)
    return status
