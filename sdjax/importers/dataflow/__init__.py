"""Graphs whose control flow is Switch, Merge, Enter, Exit and NextIteration, as TensorFlow 1 and Java write them.

`structure` finds the branches and loops among a file's nodes, and `Flow.run` builds them as regions:

    block = structure(nodes, wanted)
    tensors = Flow(builder).run(block, emit)    # emit(node, inputs) builds one ordinary node
    results = [tensors[ref] for ref in wanted]
"""

from sdjax.importers.dataflow.flow import Flow, Tensors
from sdjax.importers.dataflow.nodes import Block, FlowNode, Ref
from sdjax.importers.dataflow.structuring import outermost, structure

__all__ = ["Block", "Flow", "FlowNode", "Ref", "Tensors", "outermost", "structure"]
