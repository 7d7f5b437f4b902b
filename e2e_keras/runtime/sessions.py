"""Call TensorFlow graphs through sessions, as TF Serving does, with little Python overhead."""

import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from google.protobuf import text_format
from numpy.typing import NDArray

from e2e_keras.backend import tf
from e2e_keras.runtime.tiles import CORE_COUNT, Tiling, map_tiles

# isort: split
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

Runner = Callable[..., Sequence[NDArray]]

GRAPH_FILE = "saved_model.pb"


def create_session(graph: tf.Graph, *, compiled: bool = False) -> tf.compat.v1.Session:
    """A session that runs each call on the caller's own thread, and may fuse with XLA."""
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1, allow_soft_placement=True)
    # Requests and tiles already fill the cores; splitting each operation again only adds overhead.
    # XLA, though, does every caller's work on these threads, so it needs one for each core.
    threads = os.environ.get("TF_NUM_INTRAOP_THREADS") or (CORE_COUNT if compiled else 1)
    config.intra_op_parallelism_threads = int(threads)
    config.device_count["GPU"] = 0  # for the reasons in `backend.use_cpu`
    if compiled:
        options = config.graph_options.optimizer_options
        options.cpu_global_jit, options.global_jit_level = True, options.ON_2
    return tf.compat.v1.Session(graph=graph, config=config)


def bind_session(
    session: tf.compat.v1.Session, feeds: Sequence[str], fetches: Sequence[str]
) -> Runner:
    """A function from arrays for the tensors `feeds`, of their exact dtypes, to `fetches`."""
    graph = session.graph
    operations = {operation.name for operation in graph.get_operations()}

    def get_tensor(name: str) -> tf.Tensor:
        proxy_name = _get_proxy_name(name)
        return graph.get_tensor_by_name(f"{proxy_name}:0" if proxy_name in operations else name)

    return session.make_callable(list(map(get_tensor, fetches)), list(map(get_tensor, feeds)))


def bind_tiled(
    session: tf.compat.v1.Session,
    feed: str,
    fetches: Sequence[str],
    tiling: Tiling,
    finish: Runner = lambda *fetched: fetched,
) -> Runner:
    """Like `bind_session`, in constant memory, for a graph with independent rows and no variables.

    Long inputs go through XLA, which compiles once because its tiles all have one size.
    `finish` turns each tile's fetches into its results, while they are still in the cache.
    """

    def bind_postprocessed(session: tf.compat.v1.Session) -> Runner:
        fetch = bind_session(session, [feed], fetches)
        return lambda part: finish(*fetch(part))

    run_uncompiled, rows = bind_postprocessed(session), tiling.row_count
    get_compiled = cache(lambda: bind_postprocessed(create_session(session.graph, compiled=True)))
    long_rows, total_row_count = tiling.compiled_row_count, 0

    def run_compiled_tile(part: NDArray) -> Sequence[NDArray]:
        return (
            get_compiled()(part)
            if len(part) == long_rows
            else map_tiles(run_uncompiled, part, rows)
        )

    def run_tiled(array: NDArray) -> Sequence[NDArray]:
        nonlocal total_row_count
        if not array.ndim:
            return run_uncompiled(array)
        total_row_count = len(array) + total_row_count * tiling.is_cumulative
        if total_row_count < tiling.compile_threshold_rows or len(array) < long_rows:
            return map_tiles(run_uncompiled, array, rows)
        get_compiled()  # before the threads race to create it
        return map_tiles(run_compiled_tile, array, long_rows)

    return run_tiled


def load_session(directory: Path) -> tuple[tf.compat.v1.Session, MetaGraphDef]:
    """A SavedModel's serving graph, with its variables restored and its tables initialised."""
    if (text := directory / f"{GRAPH_FILE}txt").exists():
        stored = text_format.Parse(text.read_bytes(), SavedModel())
    else:
        stored = SavedModel.FromString((directory / GRAPH_FILE).read_bytes())
    for meta in stored.meta_graphs:
        _remove_input_shapes(meta)
    # The edited graph needs a directory. The copy also avoids a path like "old [1]", which
    # TensorFlow would treat as a glob pattern.
    session, scratch = create_session(tf.Graph()), tempfile.TemporaryDirectory()
    weakref.finalize(session, scratch.cleanup)  # the graph may read its assets at any time
    Path(scratch.name, GRAPH_FILE).write_bytes(stored.SerializeToString())
    for path in directory.iterdir():
        if path.name in ("variables", "assets"):
            path.copy_into(scratch.name)
    with session.graph.as_default():
        return session, tf.compat.v1.saved_model.load(session, ["serve"], scratch.name)


def _get_proxy_name(tensor: str) -> str:
    return f"any_shape/{tensor.removesuffix(':0').replace(':', '_')}"


def _remove_input_shapes(meta: MetaGraphDef) -> None:
    """Give each input a proxy of unknown shape. Python checks shapes; TF Serving does not."""
    inputs = (
        each for signature in meta.signature_def.values() for each in signature.inputs.values()
    )
    dtypes = {each.name.removesuffix(":0"): each.dtype for each in inputs if each.name}
    for node in meta.graph_def.node:
        if node.op == "Placeholder" and dtypes.pop(node.name, None):  # needs no proxy
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(None).as_proto())
            node.attr.pop("_output_shapes", None)
    for node in meta.graph_def.node:
        node.input[:] = [
            _get_proxy_name(n) if n.removesuffix(":0") in dtypes else n for n in node.input
        ]
    for name, dtype in dtypes.items():
        node = meta.graph_def.node.add(name=_get_proxy_name(name), op="PlaceholderWithDefault")
        node.input.append(name)
        node.attr["dtype"].type, node.attr["shape"].shape.unknown_rank = dtype, True
