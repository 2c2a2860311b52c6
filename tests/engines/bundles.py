"""Untrained models of any architecture, and bundles of them."""

from functools import cache

import numpy as np
import torch
from ultralytics.nn.tasks import DetectionModel

from engines.builder.activations import Activations
from engines.builder.assemble import assemble
from engines.builder.classifiers import export_classifier
from engines.builder.describe import describe
from engines.builder.export import export
from engines.builder.options import BuildOptions
from engines.builder.overflow import fp32_nodes
from engines.builder.quantise import Quantiser
from engines.models.cafm import cafm_yolov8
from engines.models.catalogue import least_side
from engines.models.classifier import Classifier
from engines.runtime.manifest import Gate, Manifest

LABELS = ["rot", "spot", "mould"]


def noise(size, count=2):
    return np.random.default_rng(0).integers(256, size=(count, 1, size[1], size[0], 3), dtype=np.uint8)


def random_model(architecture, size=(160, 96)):
    """`architecture` is one of Ultralytics' layouts, such as yolo11m, or cafm-yolov8 and a size."""
    torch.manual_seed(0)
    if architecture.startswith("cafm-"):
        model = cafm_yolov8(architecture[-1], len(LABELS))
    else:
        model = DetectionModel(f"{architecture}.yaml", nc=len(LABELS), verbose=False)
    # Without real statistics the signal dies within a few layers, and every graph would pass every test.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data *= 0.5
    with torch.no_grad():
        model.train()(torch.from_numpy(noise(size, 4)[:, 0]).permute(0, 3, 1, 2) / 255)
    model.names, model.args = dict(enumerate(LABELS)), {}
    return model.eval()


@cache
def random_bundle(architecture, size=(160, 96)):
    model = random_model(architecture, size)
    graph = export(model, size)
    activations = Activations(graph, noise(size))
    manifest = Manifest(
        name=architecture,
        labels=LABELS,
        input_size=size,
        strides=[int(stride) for stride in model.stride],
        precisions=["fp16", "int8"],
        fp32_nodes=fp32_nodes(graph, activations.peaks),
        gate=Gate(status="skipped"),
    )
    return assemble(manifest, graph, Quantiser(graph, activations, manifest.fp32_nodes).graph())


def random_classifier(architecture):
    """One of the backbones or lddta, at a small size."""
    torch.manual_seed(0)
    model = Classifier(architecture, LABELS, max(least_side(architecture), 96))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data.fill_(0.5)
    with torch.no_grad():
        images = torch.from_numpy(noise((model.imgsz,) * 2, 4)[:, 0]).permute(0, 3, 1, 2) / 255
        model.network.head.weight /= model.train()(images).std()
    return model.eval()


@cache
def random_classifier_bundle(architecture):
    model = random_classifier(architecture)
    manifest = describe(model, BuildOptions(architecture))
    graph = export_classifier(model, manifest.input_size)
    activations = Activations(graph, noise(manifest.input_size))
    manifest.fp32_nodes, manifest.gate = fp32_nodes(graph, activations.peaks), Gate(status="skipped")
    return assemble(manifest, graph, Quantiser(graph, activations, manifest.fp32_nodes).graph())
