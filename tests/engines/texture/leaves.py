"""Drawn leaves whose diseased share is known, and a classifier of colours that compiles in a moment."""

import cv2
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from engines.builder.assemble import assemble
from engines.runtime.head import INPUT, LOGITS
from engines.runtime.manifest import Manifest

GREEN, BROWN, YELLOW, GREY = (50, 130, 60), (40, 75, 120), (50, 190, 210), (150, 140, 150)


def leaf(spots=0, radius=12, colour=BROWN, seed=0, tissue=GREEN, ground=GREY):
    """A leaf, half in shade, on a plain ground; and the share of it that the spots cover."""
    random = np.random.default_rng(seed)
    blade = cv2.ellipse(np.zeros((256, 256), np.uint8), (128, 128), (110, 85), 0, 0, 360, 1, -1) > 0
    sick = np.zeros((256, 256), np.uint8)
    for centre in random.integers((65, 85), (190, 170), (spots, 2)).tolist():
        cv2.circle(sick, centre, radius, 1, -1)
    image = np.where(blade[..., None], np.where(sick[..., None], colour, tissue), ground)
    image = image * np.linspace(0.6, 1.1, 256)[:, None] + random.normal(0, 4, image.shape)
    return image.clip(0, 255).astype(np.uint8), (blade & (sick > 0)).sum() / blade.sum()


def colour_bundle(labels=("mould", "healthy", "spot"), gain=0.1):
    """Gives the first label to a blue picture, the second to a green one and the third to a red one."""
    node, info = helper.make_node, helper.make_tensor_value_info
    nodes = [
        node("Cast", [INPUT], ["floats"], to=TensorProto.FLOAT),
        node("ReduceMean", ["floats"], ["means"], axes=[1, 2], keepdims=0),
        node("Mul", ["means", "gain"], ["scores"]),
        node("ReduceMax", ["scores"], ["best"], axes=[2]),
        node("Sub", ["scores", "best"], [LOGITS]),
    ]
    graph = helper.make_graph(
        nodes,
        "colours",
        [info(INPUT, TensorProto.UINT8, [1, 32, 32, 3])],
        [info(LOGITS, TensorProto.FLOAT, [1, 1, 3])],
        [numpy_helper.from_array(np.full((1, 1, 3), gain, np.float32), "gain")],
    )
    manifest = Manifest(
        name="colours", task="classify", labels=list(labels), input_size=(32, 32), precisions=["fp32"]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return assemble(manifest, model)
