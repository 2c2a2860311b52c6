"""The build report: one self-contained HTML page."""

from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from calibration.drawing import draw_boxes, fit
from calibration.files import as_text
from calibration.images import encode_jpeg
from calibration.selection import choose_images
from engines.builder.build import Built, photo_for
from engines.builder.plots import confusion, data_url, plain, png
from engines.runtime.detector import Detector

SAMPLES = 12


def _curves(measured: dict[str, Any]) -> str:
    figure = Figure((5.2, 4.6))
    axes = figure.subplots()
    for (precision, scores), style in zip(measured.items(), ("-", "--"), strict=False):
        for index, it in enumerate(it for it in scores.classes if it.objects):
            label = plain(it.name) if precision == "fp32" and index < 20 else None
            axes.plot(np.linspace(0, 1, len(it.pr_curve)), it.pr_curve, style, color=f"C{index}", label=label)
    title = "FP32 solid, INT8 dashed" if "int8" in measured else "FP32"
    axes.set(xlabel="Recall", ylabel="Precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02), title=title)
    axes.legend(fontsize=8, loc="lower left")
    return png(figure)


def _sample_detections(built: Built, detector: Detector) -> list[tuple[str, str]]:
    chosen = choose_images(built.validation or built.calibration, SAMPLES)
    pictures = []
    for sample in chosen:
        image = photo_for(sample, built.bundle.manifest)
        found = detector.submit(image).result()
        small = fit(image, 360)
        captions = [f"{label} {score:.2f}" for label, score in zip(found.labels, found.scores, strict=True)]
        drawn = draw_boxes(small, found.xyxy * small.shape[1] / image.shape[1], captions, found.class_ids)
        pictures.append((as_text(sample.image.name), data_url("jpeg", encode_jpeg(drawn))))
    return pictures


def render(built: Built) -> str:
    bundle = built.bundle
    measured = {precision: it.scores for precision, it in built.measured.items()}
    shown = "int8" if "int8" in bundle.manifest.precisions else "fp32"
    with Detector(bundle, shown, backend="cpu") as detector:
        samples = _sample_detections(built, detector)
    plots = {}
    if measured and bundle.manifest.task == "detect":
        plots["Precision against recall"] = _curves(measured)
    if measured:
        title = f"Confusion in {shown.upper()}"
        plots[title] = confusion(title, bundle.manifest.labels, measured[shown].confusion)
    source = files("engines.builder").joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        model_id=bundle.model_id,
        manifest=bundle.manifest,
        default=bundle.choose_precision(),
        measured=measured,
        plots=plots,
        shown=shown,
        samples=samples,
    )
