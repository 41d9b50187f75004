"""ONNX's pooling operators, a node at a time or inside `onnx.reference.ReferenceEvaluator`.

>>> import numpy, onnx.reference, poolkit
>>> node = onnx.helper.make_node("GlobalMaxPool", ["x"], ["y"])
>>> evaluator = onnx.reference.ReferenceEvaluator(node, new_ops=poolkit.onnx.OPS)
>>> evaluator.run(None, {"x": numpy.array([[[1.0, 5.0, 2.0]]])})
[array([[[5.]]])]
"""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx.reference.op_run import OpRun

from ._node import Node
from ._operators import OPERATORS

__all__ = ["OPS", "run_node"]


def run_node(node: onnx.NodeProto, inputs: Sequence[Any], opset: int | None = None) -> list[Any]:
    """The outputs of a pooling node, as NumPy arrays, by the rules of `opset` or of the newest.

    >>> import numpy, onnx, poolkit
    >>> node = onnx.helper.make_node("MaxPool", ["x"], ["y", "indices"], kernel_shape=[2])
    >>> poolkit.onnx.run_node(node, [numpy.array([[[1.0, 5.0, 2.0]]])])
    [array([[[5., 5.]]]), array([[[1, 1]]])]
    """
    if not isinstance(node, onnx.NodeProto):
        raise TypeError(f"node is a {type(node).__name__}, but must be an onnx.NodeProto")
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return _run(node, attributes, inputs, opset)


def _run(
    proto: onnx.NodeProto, attributes: dict[str, Any], inputs: Sequence[Any], opset: int | None
) -> list[Any]:
    if proto.op_type not in OPERATORS or proto.domain not in ("", "ai.onnx"):
        raise ValueError(
            f"node is a {proto.op_type!r} of domain {proto.domain!r}, "
            f"but must be one of ONNX's own {', '.join(OPERATORS)}"
        )
    node = Node(proto, attributes, opset)
    return OPERATORS[proto.op_type](node, *node.checked(inputs))


class _Op(OpRun):
    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        # The evaluator adds the defaults of the newest opset, whichever the model has.
        given = {each.name: attributes[each.name] for each in self.onnx_node.attribute}
        return tuple(_run(self.onnx_node, given, inputs, self.run_params["opsets"][""]))


OPS: list[type[OpRun]] = [type(name, (_Op,), {"__module__": __name__}) for name in OPERATORS]
"""The operators, for `ReferenceEvaluator(model, new_ops=OPS)`."""
