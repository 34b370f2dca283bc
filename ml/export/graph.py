"""Export of a network to ONNX, verified against the PyTorch output."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from purgeline.ml.arrays import Floats
from purgeline.ml.errors import ModelError
from purgeline.ml.models.contract import Inputs
from purgeline.ml.models.neural import NeuralModel

ONNX_OUTPUT_NAME = "output"
TOLERANCE = 1e-5


class _PositionalInputWrapper(nn.Module):
    """Adapts a network that takes a batch mapping to the positional inputs that ONNX export requires."""

    def __init__(self, network: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self.names = names

    def forward(self, *values: Tensor) -> Tensor:
        output: Tensor = self.network(dict(zip(self.names, values, strict=True)))
        return output


def write_onnx_graph(model: NeuralModel, inputs: Inputs, path: Path) -> tuple[dict[str, Floats], Floats]:
    """Write the network of `model` to `path` as a float32 ONNX graph with a dynamic row count.

    Returns the graph inputs for `inputs`, and the expected output. Raises `ModelError` if onnxruntime and PyTorch
    differ by more than `TOLERANCE`.
    """
    batch = model.build_batch_source(inputs, model.build_input_arrays(inputs), "cpu")[torch.arange(len(inputs))]
    values = tuple(tensor.float() if tensor.is_floating_point() else tensor for tensor in batch.values())
    network = _PositionalInputWrapper(model.load_trained_network(), list(batch)).eval()
    with torch.no_grad():
        expected = network(*values).numpy()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        row_dimension = torch.export.Dim("rows")
        program = torch.onnx.export(
            network,
            values,
            input_names=list(batch),
            output_names=[ONNX_OUTPUT_NAME],
            dynamic_shapes=(tuple({0: row_dimension} for _ in values),),
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # It holds stack traces with local file paths.
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    graph_inputs = {name: tensor.numpy() for name, tensor in zip(batch, values, strict=True)}
    graph_inputs = {graph_input.name: graph_inputs[graph_input.name] for graph_input in session.get_inputs()}
    if not np.allclose(session.run([ONNX_OUTPUT_NAME], graph_inputs)[0], expected, rtol=TOLERANCE, atol=TOLERANCE):
        raise ModelError(
            f"The model is not exported: its onnxruntime and PyTorch outputs differ by more than {TOLERANCE}."
        )
    return graph_inputs, expected
