"""The modem as one LiteRT model with the SavedModel's signatures, in built-in operators only."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import suppress_stderr, tf
from e2e_keras.core.units import from_iq
from e2e_keras.errors import import_optional
from e2e_keras.export.formats import get_layout
from e2e_keras.export.golden import GoldenVectors, Outputs, check_close
from e2e_keras.export.savedmodel import translate_write_errors
from e2e_keras.transceivers.networks import KerasTransceiver


def write(transceiver: KerasTransceiver, directory: Path) -> None:
    """Write modem.tflite and golden.npz, once LiteRT's interpreter has reproduced the vectors."""
    runtime = import_optional("ai_edge_litert.interpreter", "litert")
    golden, layout = GoldenVectors.from_modem(transceiver), get_layout(transceiver.frame)

    def run_signature(name: str, array: NDArray) -> Outputs:
        input_name = transceiver.signatures[name].spec.name
        runner = interpreter.get_signature_runner(name)
        batches = np.split(array, len(array) // (layout.litert_batch_size or len(array)))
        responses = [runner(**{input_name: batch}) for batch in batches]
        return {
            key: np.concatenate([response[key] for response in responses]) for key in responses[0]
        }

    with suppress_stderr():
        content = _convert_model(transceiver, layout.litert_batch_size)
        interpreter = runtime.Interpreter(model_content=content)
        actual = golden.check_export(run_signature)
    expected = transceiver.decode_soft(from_iq(golden.received)).probabilities
    if expected is not None:
        check_close(
            "probabilities", actual["probabilities"], expected, golden.tolerances.confidence
        )
    (directory / "modem.tflite").write_bytes(content)
    metadata: dict[str, Any] = {"format_version": layout.version, **golden.arrays}
    np.savez(directory / "golden.npz", llr_tolerance=golden.tolerances.llr, **metadata)


def _convert_model(transceiver: KerasTransceiver, batch_size: int | None) -> bytes:
    signatures = {}
    for name, (spec, function) in transceiver.signatures.items():
        batch_spec = tf.TensorSpec([batch_size, *spec.shape[1:]], spec.dtype, spec.name)
        signatures[name] = tf.function(function, input_signature=[batch_spec], autograph=False)
    with tempfile.TemporaryDirectory() as saved_model_directory, translate_write_errors():
        tf.saved_model.save(tf.Module(), saved_model_directory, signatures)
        return tf.lite.TFLiteConverter.from_saved_model(saved_model_directory).convert()
