"""A Keras model as C statements, layer by layer. Every tensor is a flat float array."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.backend import keras
from e2e_keras.errors import UserError
from e2e_keras.transceivers.layer_graph import LayerGraph

ALIGNMENT = 16  # arrays in the workspace start at multiples of this many floats (a cache line)


class CArray(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of one block
    step: int | None = None  # floats between the starts of its rows, if they overlap

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def format_element(self, shape: tuple[int, ...] | None = None) -> str:
        """The expression for element i, when the array is broadcast to `shape`."""
        if shape in (None, self.shape):
            width = self.shape[-1]
            return f"{self}[i / {width} * {self.step} + i % {width}]" if self.step else f"{self}[i]"
        strides = [self.step or math.prod(self.shape[1:])]
        strides += [math.prod(self.shape[axis + 1 :]) for axis in range(1, len(self.shape))]
        terms = [
            f"i / {math.prod(shape[axis + 1 :])} % {count} * {stride}"
            for axis, (count, stride) in enumerate(zip(self.shape, strides, strict=True))
            if count > 1
        ]
        return f"{self}[{' + '.join(terms) or 0}]"

    def __str__(self) -> str:
        return self.name


# Takes the program, the layer, the shape of one block's (first) output, and the inputs.
Translator = Callable[..., CArray | list[CArray]]


class CProgram:
    """The `constants` and `statements` that turn the array `source` into the array `result`.

    Arrays are on the stack. With `in_workspace`, they are instead in the first `workspace_size`
    floats of the C array `work`, and the space of those that are no longer needed is reused.
    """

    def __init__(
        self,
        model: keras.Model,
        translators: Mapping[type, Translator],
        source: str,
        *,
        in_workspace: bool = False,
    ) -> None:
        self.constants: dict[str, NDArray] = {}
        self.statements: list[str] = []
        self.workspace_size = 0
        self._source, self._in_workspace, self._array_count = source, in_workspace, 0
        self._allocations: dict[str, range] = {}
        wiring = LayerGraph.from_model(model)
        arrays_by_id = {id(wiring.source): CArray(source, wiring.source.shape[1:])}
        sources = [list(map(id, keras.tree.flatten(call.inputs))) for call in wiring.calls]
        for index, (layer, _, outputs) in enumerate(wiring.calls):
            translate = next((translators[c] for c in type(layer).mro() if c in translators), None)
            if translate is None:
                raise build_unsupported_error(layer)
            self.statements.append(f"/* {type(layer).__name__} */")
            translated = translate(
                self, layer, outputs[0].shape[1:], *map(arrays_by_id.get, sources[index])
            )
            arrays = [translated] if isinstance(translated, CArray) else translated
            for tensor, array in zip(outputs, arrays, strict=True):
                arrays_by_id[id(tensor)] = array._replace(shape=tensor.shape[1:])
            live_ids = {id(wiring.result)}.union(*sources[index + 1 :])
            live_names = {arrays_by_id[each].name for each in live_ids & arrays_by_id.keys()}
            self._allocations = {
                name: allocation
                for name, allocation in self._allocations.items()
                if name in live_names
            }
        self.result = self.pack_rows(arrays_by_id[id(wiring.result)])

    def add_constant(self, values: ArrayLike) -> str:
        """The name of a table of `values`. A layer that is called again shares its tables."""
        flat = np.asarray(values, np.float32).ravel()
        equal = (name for name, other in self.constants.items() if np.array_equal(flat, other))
        name = next(equal, f"{self._source}_w{len(self.constants)}")
        self.constants[name] = flat
        return name

    def declare_array(self, size: int) -> CArray:
        self._array_count += 1
        name, start = f"t{self._array_count}", 0
        if not self._in_workspace:
            self.statements.append(f"float {name}[{size}];")
            return CArray(name, (size,))
        for allocation in sorted(
            self._allocations.values(), key=lambda allocation: allocation.start
        ):
            if start + size <= allocation.start:
                break
            start = allocation.stop + -allocation.stop % ALIGNMENT
        self._allocations[name] = range(start, start + size)
        self.workspace_size = max(self.workspace_size, start + size)
        self.statements.append(f"float *const {name} = work + {start};")
        return CArray(name, (size,))

    def add_loop(self, count: int, statement: str) -> None:
        self.statements.append(f"for (long i = 0; i < {count}; i++) {statement};")

    def compute_array(self, size: int, expression: str) -> CArray:
        """A new array whose element i is `expression`."""
        output = self.declare_array(size)
        self.add_loop(size, f"{output}[i] = {expression}")
        return output

    def pack_rows(self, x: CArray) -> CArray:
        """`x` with rows that do not overlap, so that element i is x[i]."""
        return (
            self.compute_array(x.size, x.format_element())._replace(shape=x.shape) if x.step else x
        )

    def sum_columns(self, size: int, expression: str, width: int = 1) -> CArray:
        """[width]: the column sums of `expression` for each i below `size`, in rows of `width`."""
        output, compensation = self.compute_array(width, "0"), self.compute_array(width, "0")
        self.add_loop(
            size,
            f"add_compensated({output} + i % {width}, {compensation} + i % {width}, {expression})",
        )
        return output

    def accumulate_product(self, output: CArray, x: CArray, matrix: ArrayLike) -> None:
        """output += x · matrix [inputs, outputs], for each row of x."""
        inputs, outputs = np.shape(matrix)
        arguments = f"{output}, {x}, {self.add_constant(matrix)}, {x.size // inputs}"
        self.statements.append(f"accumulate({arguments}, {x.step or inputs}, {inputs}, {outputs});")

    def apply_affine(self, x: CArray, matrix: ArrayLike, bias: ArrayLike | None) -> CArray:
        inputs, outputs = np.shape(matrix)
        start = "0" if bias is None else f"{self.add_constant(bias)}[i % {outputs}]"
        output = self.compute_array(x.size // inputs * outputs, start)
        self.accumulate_product(output, x, matrix)
        return output


def build_unsupported_error(layer: keras.Layer) -> UserError:
    return UserError(
        f"layer {layer.name} ({type(layer).__name__}) cannot be exported as C; use litert"
    )


def format_literal(value: ArrayLike) -> str:
    """One number as a float constant."""
    return f"({float(np.asarray(value).item()):.8e}f)"


def format_conjugate_product(a: CArray | str, b: CArray | str, index: str = "0") -> str:
    """Element i of the complex array `a` times the conjugate of the number at b[index]."""
    return f"({a}[i] * {b}[{index}] + (i % 2 ? -{a}[i - 1] : {a}[i + 1]) * {b}[{index} + 1])"
