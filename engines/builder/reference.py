"""Running a graph exactly as written, on a runtime that no back end uses."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from engines.runtime.graph import rebuild
from engines.runtime.head import INPUT


class Reference:
    """Gives the graph's outputs, or the inner float `tensors` that are named.

    `quick` lets the runtime fuse and reorder the float arithmetic, which moves only the last digits.
    """

    def __init__(
        self, model: onnx.ModelProto, tensors: Sequence[str] | None = None, *, quick: bool = False
    ) -> None:
        if tensors is not None:
            outputs = [onnx.helper.make_tensor_value_info(it, onnx.TensorProto.FLOAT, None) for it in tensors]
            model = rebuild(model, model.graph.node, outputs=outputs)
        options = onnxruntime.SessionOptions()
        # Its optimiser would put integer kernels, with a rounding of their own, in place of Q/DQ.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        if not quick:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, image: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {INPUT: image})

    def named(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """For a part of a graph, which has inputs of its own."""
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))
