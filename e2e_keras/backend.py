"""TensorFlow and Keras, imported without their start-up noise. Import both from here."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard what native code writes to standard error before its logging is set up."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "wb") as sink:  # noqa: PTH123
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")  # or sessions cannot set their threads
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or one process takes all GPU memory
os.environ["KERAS_BACKEND"] = "tensorflow"

with suppress_stderr():
    import keras
    import tensorflow as tf

    tf.config.list_physical_devices()

tf.get_logger().setLevel(logging.ERROR)
logging.getLogger("absl").setLevel(logging.ERROR)


@contextmanager
def use_cpu() -> Iterator[None]:
    """Place this thread's operations and variables on the CPU. Also a decorator: `@use_cpu()`.

    A GPU's TF32 arithmetic would change LLRs. The GPU stays visible, because a user's link runs
    on a thread of its own and may use TensorFlow.
    """
    with tf.device("/CPU:0"):
        yield


__all__ = ["keras", "suppress_stderr", "tf", "use_cpu"]
