"""Encode and decode with only the stock stubs (pip install tensorflow-serving-api).

python serving/client.py HOST:PORT NAME
"""

import argparse

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub


def round_trip(address: str, name: str, messages: list[int]) -> list[int]:
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
        stub = PredictionServiceStub(channel)

        request = PredictRequest(model_spec={"name": name, "signature_name": "encode"})
        request.inputs["messages"].CopyFrom(tf.make_tensor_proto(messages, tf.int32))
        encoded = stub.Predict(request, timeout=10)
        iq = tf.make_ndarray(encoded.outputs["iq"])  # float32 [batch, L, 2]

        received = iq + np.random.default_rng(0).normal(0, 0.05, iq.shape)  # your link goes here

        request = PredictRequest(model_spec={"name": name, "signature_name": "decode"})
        request.model_spec.version.CopyFrom(encoded.model_spec.version)  # the matching receiver
        request.inputs["iq"].CopyFrom(tf.make_tensor_proto(received.astype(np.float32)))
        return tf.make_ndarray(stub.Predict(request, timeout=10).outputs["messages"]).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("name")
    options = parser.parse_args()
    sent = [0, 1, 1, 0]
    print("sent", sent, "and decoded", round_trip(options.address, options.name, sent))
