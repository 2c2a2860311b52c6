"""Turn a detector's or a classifier's checkpoint into a bundle, calibrated and gated on its dataset."""

import argparse
import logging
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from calibration.arguments import add_data_arguments, count, dataset_from
from calibration.errors import LeafscoutError
from calibration.files import as_text, prepare_folder, write_atomically
from engines.builder.options import BuildOptions
from engines.runtime.backend import has_gpu
from engines.runtime.bundle import MANIFEST
from engines.runtime.manifest import PRECISIONS

log = logging.getLogger(__name__)

MAX_NAME_BYTES = 200
_OTHER_KINDS = {".pt": "a checkpoint", ".onnx": "an ONNX model", ".engine": "a TensorRT engine"}


def _precisions(text: str) -> tuple[str, ...]:
    asked = set(text.lower().replace(",", " ").split())
    if not asked or asked - set(PRECISIONS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of {', '.join(PRECISIONS)}")
    return tuple(precision for precision in PRECISIONS if precision in asked)


def _frame(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*[xX\u00d7:]\s*([1-9]\d*)\s*", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1920x1080")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", type=Path, metavar="WEIGHTS", help="the .pt checkpoint of a YOLO detector or a classifier")
    add_data_arguments(parser)
    add("--out", required=True, metavar="FILE", help="the bundle; the report goes beside it")
    add("--precision", type=_precisions, default=BuildOptions.precisions, help="default: fp16,int8")
    add("--imgsz", type=count, metavar="N", help="the input's long side; default: as the model was trained")
    add("--frame", type=_frame, metavar="WxH", help="the camera's frame, whose shape the input then takes")
    add(
        "--iou",
        type=float,
        default=BuildOptions.iou,
        help="a detector drops the weaker of two boxes of a class that overlap by more; default: %(default)g",
    )
    add("--no-gate", action="store_true", help="leave the validation split out; the bundle records it")
    add(
        "--budget",
        type=float,
        default=BuildOptions.budget_points,
        metavar="POINTS",
        help="the mAP50-95, or a classifier's accuracy, that INT8 may lose; default: %(default)g",
    )
    add(
        "--calibration-images",
        type=count,
        default=BuildOptions.calibration_images,
        metavar="N",
        help="default: %(default)s",
    )
    add("--name", help="the model's name in alerts; default: that of FILE")


def _is_bundle(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return MANIFEST in archive.namelist()
    return False


def _target(given: str) -> Path:
    """Where the bundle goes. It may replace a bundle, and nothing else."""
    out = Path(given).expanduser()
    if len(os.fsencode(out.name)) > MAX_NAME_BYTES:
        raise LeafscoutError(f"--out has a name of over {MAX_NAME_BYTES} bytes: shorten it")
    if out.is_dir() or given.endswith("/"):
        raise LeafscoutError(f"--out {out} is a folder: name a file, such as {out / 'model.bundle'}")
    if kind := _OTHER_KINDS.get(out.suffix.lower()):
        raise LeafscoutError(f"--out {out} names {kind}: use {out.with_suffix('.bundle')}")
    if out.exists() and not (out.is_file() and (not out.stat().st_size or _is_bundle(out))):
        raise LeafscoutError(f"--out {out} exists, and is not a bundle: remove it, or name another file")
    prepare_folder(out.parent, "--out")
    return out


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.budget <= 100:
        raise LeafscoutError(f"--budget is in points of mAP or accuracy, from 0 to 100, not {args.budget}")
    if not 0 <= args.iou <= 1:
        raise LeafscoutError(f"--iou is a share, from 0 to 1, not {args.iou}")
    out, weights = _target(args.out), args.weights.expanduser()
    try:
        from engines.builder.build import build
        from engines.builder.load import labels_of, load_model, source_of, task_of
        from engines.builder.report import render
    except ModuleNotFoundError as error:
        raise LeafscoutError(
            f"building needs {error.name}, which a device install leaves out: `pip install '.[build]'`"
        ) from error

    logging.getLogger("engines.runtime.detector").setLevel(logging.WARNING)  # It would announce every trial.
    model = load_model(weights)
    # Calibration needs only the photos, so without the gate their classes need not be the model's.
    dataset = dataset_from(args, None if args.no_gate else labels_of(model), task_of(model))
    options = BuildOptions(
        name=as_text(args.name or out.stem),
        precisions=args.precision,
        imgsz=args.imgsz,
        frame=args.frame,
        iou=args.iou,
        gate=not args.no_gate,
        budget_points=args.budget,
        calibration_images=args.calibration_images,
    )
    built = build(model, dataset, options, source_of(weights))
    page = render(built)
    built.bundle.save(out)
    report = out.with_name(f"{out.stem}.report.html")
    write_atomically(report, page.encode())
    print(as_text(f"Wrote {out} ({built.bundle.model_id}, {out.stat().st_size / 1e6:.1f} MB) and {report}"))
    if has_gpu():
        from engines.commands.compile import compile_bundle

        try:
            compile_bundle(built.bundle, out=out.parent)
        except LeafscoutError as error:
            log.warning("The bundle is whole, but no engine was compiled for this GPU: %s", error)
    return 0
