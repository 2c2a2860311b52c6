"""The options that `run` and `doctor` share."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge.config import Config

_FLAGS = {
    "model": ("BUNDLE", "a bundle file, or a shipped model's name (default: strawberry)"),
    "second_opinion": ("BUNDLE", "a classifier that judges each alert's box; it holds no alert back"),
    "source": ("S", "a video, a photo, a folder, /dev/video0, rtsp://HOST/PATH, csi://0 or gst:PIPELINE"),
    "broker": ("URL", "mqtt://HOST:PORT or mqtts://HOST:PORT (default: mqtt://127.0.0.1:1883)"),
    "device_id": ("ID", "this device's name in topics and alerts (default: the host name)"),
    "state_dir": ("DIR", "where unsent alerts are kept (default: ~/.local/state/leafscout)"),
}


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a TOML file; LEAFSCOUT_* variables and flags win over it"
    )
    for name, (metavar, meaning) in _FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=meaning)
    parser.add_argument(
        "--severity", action=argparse.BooleanOptionalAction, help="give each alert its leaf's diseased share"
    )


def config_from(args: argparse.Namespace) -> "Config":
    from edge.config import load_config

    return load_config(args.config, {name: getattr(args, name) for name in (*_FLAGS, "severity")}, os.environ)
