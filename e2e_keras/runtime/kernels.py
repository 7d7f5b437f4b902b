"""Inner loops, compiled by Numba once for each machine."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(**options: Any) -> Callable[[Callable], Callable]:
    """Compile a function that releases the GIL. `options` are Numba's."""
    options |= {"nogil": True, "error_model": "numpy"}

    def compile_function(function: Callable) -> Callable:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the package's directory nor the user's cache can be written
            return numba.njit(**options)(function)

    return compile_function
