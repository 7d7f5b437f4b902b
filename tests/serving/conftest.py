import shutil

import pytest


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    """A third-party model: it has a variable, mixes its rows, and takes strings."""
    from e2e_keras.backend import tf

    module = tf.Module()
    module.scale = tf.Variable(3.0)
    total = tf.function(lambda x: {"y": module.scale * tf.cumsum(x)}, autograph=False)
    join = tf.function(lambda a, b: {"ab_bytes": a + b, "n": tf.size(a)}, autograph=False)
    text = tf.TensorSpec([None], tf.string)
    signatures = {
        "serving_default": total.get_concrete_function(tf.TensorSpec([None])),
        "join": join.get_concrete_function(text, text),
    }
    directory = tmp_path_factory.mktemp("foreign") / "1"
    tf.saved_model.save(module, str(directory), signatures)
    return directory


@pytest.fixture
def base(foreign, tmp_path):
    """The base path of the model "m", whose version 1 is `foreign`."""
    shutil.copytree(foreign, tmp_path / "m/1")
    return tmp_path / "m"
