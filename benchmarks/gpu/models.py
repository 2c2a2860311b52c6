"""One checkpoint as an FP16 bundle, and as Ultralytics' FP16 engines."""

import json
from pathlib import Path

import onnx

from benchmarks.gpu import stand_in
from engines.builder.assemble import assemble
from engines.builder.export import OPSET, export
from engines.models.checkpoint import load_checkpoint
from engines.runtime.bundle import Bundle
from engines.runtime.manifest import Manifest
from engines.runtime.tensorrt.half import to_fp16


def our_bundle(weights: Path, size: tuple[int, int]) -> Bundle:
    model = load_checkpoint(weights)
    manifest = Manifest(
        name=weights.stem,
        labels=list(model.names.values()),
        input_size=size,
        strides=model.stride.int().tolist(),
        precisions=["fp16"],
    )
    return assemble(manifest, export(model, size))


def peer_engine(weights: Path, size: tuple[int, int], folder: Path) -> Path:
    """Its own export. For the stand-in, that is its ONNX graph, retyped as FP16 in the way that ours is."""
    from ultralytics.engine.exporter import Exporter

    model = load_checkpoint(weights)
    model.pt_path, model.task = str(folder / f"peer-{size[0]}x{size[1]}.pt"), "detect"
    settings = {"batch": 1, "imgsz": size[::-1]}
    if not stand_in.is_needed():
        return Path(Exporter(overrides=settings | {"format": "engine", "device": 0, "quantize": 16})(model))
    settings |= {"format": "onnx", "opset": OPSET, "device": "cpu"}
    exported = Path(Exporter(overrides=settings)(model))
    graph = onnx.load(exported)
    header = json.dumps({it.key: it.value for it in graph.metadata_props}).encode()
    stem = graph.graph.node[0]
    cast = onnx.helper.make_node("Cast", stem.input[:1], ["pixels"], "pixels", to=onnx.TensorProto.FLOAT)
    stem.input[0] = "pixels"
    graph.graph.node.insert(0, cast)
    engine = exported.with_suffix(".engine")
    engine.write_bytes(len(header).to_bytes(4, "little") + header + to_fp16(graph, ()).SerializeToString())
    return engine
