"""Export a transceiver for TF Serving, as the next version of a model."""

import errno
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf import text_format
from numpy.typing import NDArray

from e2e_keras.backend import tf, use_cpu
from e2e_keras.core import files
from e2e_keras.core.units import Floats
from e2e_keras.errors import UserError
from e2e_keras.export import formats
from e2e_keras.export.golden import GoldenVectors, Outputs, check_finite
from e2e_keras.protocol.model_repository import (
    CONFIG_HEADER,
    CONFIG_NAME,
    MOUNT_PATH,
    build_server_config,
    get_history_directory,
    get_next_version,
)
from e2e_keras.protocol.tensors import write_content
from e2e_keras.runs.directory import SAVED_MODELS_DIRECTORY
from e2e_keras.runtime.sessions import bind_session, load_session
from e2e_keras.transceivers.networks import KerasTransceiver, Signature

# isort: split
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

UNPUBLISHED_PREFIX = (
    ".draft-"  # starts an unpublished version's name; servers load only numbered directories
)
KNOWN_FORMAT_VERSIONS = (1, 2)
METADATA_PATH = Path("assets.extra/e2e_keras.json")
WARM_UP_PATH = Path("assets.extra/tf_serving_warmup_requests")


@use_cpu()
def export(transceiver: KerasTransceiver, base: Path) -> Path:
    """Write, check and publish `base`/<next version>, and return that directory."""
    temporary_path = base / f"{UNPUBLISHED_PREFIX}{uuid.uuid4().hex}"
    try:
        with files.write_atomically(temporary_path) as directory:
            _save_model(transceiver, directory)
            _check_export(transceiver, directory)
        published = _publish_version(temporary_path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
    if base.parent.name == SAVED_MODELS_DIRECTORY.name:
        _update_model_config(base.parent)
    return published


class ExportMetadata(NamedTuple):
    bits: int
    frame: int


def read_metadata(directory: Path) -> ExportMetadata | None:
    """The bits and frame size of the model in `directory`, or None if e2e-keras did not export it.

    The rows of a request to such an export are independent, so a server may split the request.
    """
    if not (directory / METADATA_PATH).exists():
        return None
    metadata = json.loads((directory / METADATA_PATH).read_bytes())
    is_known = metadata["format"] in KNOWN_FORMAT_VERSIONS
    return ExportMetadata(metadata["bits"], metadata.get("frame", 1)) if is_known else None


def _add_input_checks(signature: Signature, message_count: int) -> tf.types.experimental.Callable:
    """TF Serving checks nothing but names and dtypes, so the graph checks the rest."""
    spec, function = signature

    @tf.function(input_signature=[spec], autograph=False)
    def run_checked(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs = tf.ensure_shape(inputs, spec.shape)
        if spec.dtype.is_floating:
            return function(tf.debugging.check_numerics(inputs, "iq must be finite"))
        valid = tf.reduce_all((inputs >= 0) & (inputs < message_count))
        message = f"messages must be from 0 to {message_count - 1}"
        with tf.control_dependencies([tf.debugging.Assert(valid, [message])]):
            return function(tf.identity(inputs))

    return run_checked


def _build_constant_signature(values: tuple[float | None, ...]) -> tf.types.experimental.Callable:
    """A signature that gives the same `values` for each row, with 0 for None."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, "rows")], autograph=False)
    def repeat_values(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        row = tf.constant([[value or 0 for value in values]], tf.float64)
        return {"waveform": tf.tile(row, [tf.size(rows), 1])}

    return repeat_values


@contextmanager
def translate_write_errors() -> Iterator[None]:
    """Turn TensorFlow's write errors, such as a full disk, into `UserError`."""
    try:
        yield
    except tf.errors.OpError as error:
        raise UserError(f"could not write the export: {error.message}") from error


def _save_model(transceiver: KerasTransceiver, directory: Path) -> None:
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    message_count = 2**transceiver.bits
    signatures = {
        name: _add_input_checks(each, message_count)
        for name, each in transceiver.signatures.items()
    }
    if transceiver.waveform:
        signatures["waveform"] = _build_constant_signature(astuple(transceiver.waveform))
    with translate_write_errors():
        tf.saved_model.save(tf.Module(), str(directory), signatures, options)
        (directory / METADATA_PATH).parent.mkdir()
        metadata = {"format": formats.get_layout(transceiver.frame).version}
        metadata |= ExportMetadata(transceiver.bits, transceiver.frame)._asdict()
        (directory / METADATA_PATH).write_text(json.dumps(metadata))
        with tf.io.TFRecordWriter(str(directory / WARM_UP_PATH)) as records:
            messages, iq = transceiver.enumerate_messages()[:2], _draw_test_blocks(transceiver)[:4]
            records.write(_build_warm_up_record("encode", "messages", messages))
            records.write(_build_warm_up_record("decode", "iq", iq))
            records.write(_build_warm_up_record("decode", "iq", iq, "messages"))
            records.write(_build_warm_up_record("decode_soft", "iq", iq))


def _build_warm_up_record(
    signature: str, input_name: str, array: NDArray, *output_filter: str
) -> bytes:
    log = PredictionLog()
    request = log.predict_log.request
    request.model_spec.signature_name = signature
    request.output_filter.extend(output_filter)
    write_content(request.inputs[input_name], array)
    return log.SerializeToString()


def _draw_test_blocks(transceiver: KerasTransceiver) -> Floats:
    shape = (min(64, transceiver.tiling.row_count), *transceiver.output_shape, 2)
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _check_export(transceiver: KerasTransceiver, directory: Path) -> None:
    """Run `directory` as TF Serving will, and compare every output with the Keras models'."""
    session, meta = load_session(directory)
    for function in meta.graph_def.library.function:
        if "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b:
            raise UserError("a layer of the receiver needs XLA, which TF Serving disables")

    def run_signature(name: str, array: NDArray) -> Outputs:
        signature = meta.signature_def[name]
        feeds = [tensor.name for tensor in signature.inputs.values()]
        fetches = {output: tensor.name for output, tensor in signature.outputs.items()}
        outputs = bind_session(session, feeds, [*fetches.values()])(array)
        return dict(zip(fetches, outputs, strict=True))

    with closing(session):  # `with session` would make its graph the default for Keras
        if transceiver.frame == 1:
            _check_every_codeword(transceiver, run_signature)
        else:
            GoldenVectors.from_modem(transceiver).check_export(run_signature)


def _check_every_codeword(
    transceiver: KerasTransceiver, run_signature: Callable[[str, NDArray], Outputs]
) -> None:
    messages, iq = transceiver.enumerate_messages(), _draw_test_blocks(transceiver)
    logits = transceiver.receiver(iq, training=False)
    sent = transceiver.transmitter(messages, training=False).numpy()
    check_finite(logits, sent)
    actual = run_signature("encode", messages)
    actual |= run_signature("decode", iq) | run_signature("decode_soft", iq)
    logit_tolerance = 1e-3 + 1e-5 * np.abs(logits).max()  # rounding error is relative
    probabilities = tf.nn.softmax(logits).numpy()
    chosen = probabilities[np.arange(len(iq)), actual["messages"]]  # rounding may decide a tie
    llr = transceiver.compute_soft_decisions(logits)["llr"].numpy()
    comparisons = {
        "iq": (actual["iq"], sent, 1e-5),
        "messages": (chosen, probabilities.max(1), logit_tolerance),
        "confidence": (actual["confidence"], probabilities.max(1), logit_tolerance),
        "probabilities": (actual["probabilities"], probabilities, logit_tolerance),
        "llr": (actual["llr"].clip(-50, 50), llr.clip(-50, 50), logit_tolerance),
    }
    for name, (exported, expected, tolerance) in comparisons.items():
        if not np.allclose(exported, expected, atol=tolerance):
            raise UserError(f"the export's {name} differ from the Keras model's; nothing exported")


def _publish_version(temporary_path: Path) -> Path:
    """Rename `temporary_path` to the next version number.

    Renaming fails if the target has content, so two exporters never get the same number.
    """
    history = get_history_directory(temporary_path.parent)
    history.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            published = temporary_path.rename(
                temporary_path.with_name(str(get_next_version(temporary_path.parent)))
            )
            (history / published.name).touch()
            return published
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


def _update_model_config(root: Path) -> None:
    """Update `root`'s models.config, and repeat if another exporter has changed the list."""
    path, written = root / CONFIG_NAME, None
    if path.exists() and not path.read_bytes().startswith(CONFIG_HEADER.encode()):
        return
    while (config := build_server_config(root, MOUNT_PATH)) != written:
        with files.write_atomically(path, overwrite=True) as temporary_path:
            temporary_path.write_bytes(
                (CONFIG_HEADER + text_format.MessageToString(config)).encode()
            )
        written = config
