"""A functional Keras model as the list of its layers' calls, to be run in other ways."""

from collections.abc import Callable
from typing import Any, NamedTuple

from e2e_keras.backend import keras

LayerFunction = Callable[[keras.Layer, Any], Any]  # a layer and its inputs, to its outputs


class LayerCall(NamedTuple):
    layer: keras.Layer
    inputs: Any  # a KerasTensor, or a list of them
    outputs: list[keras.KerasTensor]


class LayerGraph(NamedTuple):
    source: keras.KerasTensor
    calls: list[LayerCall]  # in an order that can be run. A shared layer has several
    result: keras.KerasTensor

    @classmethod
    def from_model(cls, model: keras.Model) -> LayerGraph:
        """For a model of one input and one output. Cloning is how Keras shows each call."""
        calls, originals = [], {operation.name: operation for operation in model.operations}

        def record_call(clone: keras.Layer, *inputs: Any, **options: Any) -> Any:
            outputs = clone(*inputs, **options)
            arguments = inputs[0] if len(inputs) == 1 else list(inputs)
            calls.append(LayerCall(originals[clone.name], arguments, keras.tree.flatten(outputs)))
            return outputs

        clone = keras.models.clone_model(model, call_function=record_call)
        return cls(clone.inputs[0], calls, clone.outputs[0])

    def run_layers(self, source: Any, apply: LayerFunction) -> Any:
        """The model's output for `source`, if `apply` makes each call."""
        values = {id(self.source): source}
        for layer, inputs, outputs in self.calls:
            arguments = keras.tree.map_structure(lambda tensor: values[id(tensor)], inputs)
            results = keras.tree.flatten(apply(layer, arguments))
            values.update(zip(map(id, outputs), results, strict=True))
        return values[id(self.result)]
