"""A minimal baseline server, on tf.saved_model.load and make_tensor_proto.

python -m benchmarks.plain_server VERSION_DIRECTORY
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from aiohttp import web

from e2e_keras.backend import tf

# isort: split
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


class PlainServicer(prediction_service_pb2_grpc.PredictionServiceServicer):
    def __init__(self, directory: str) -> None:
        self.model = tf.saved_model.load(directory)

    def Predict(
        self, request: predict_pb2.PredictRequest, context: grpc.ServicerContext
    ) -> predict_pb2.PredictResponse:
        signature = self.model.signatures[request.model_spec.signature_name]
        inputs = {key: tf.constant(tf.make_ndarray(value)) for key, value in request.inputs.items()}
        response = predict_pb2.PredictResponse()
        for key, value in signature(**inputs).items():
            response.outputs[key].CopyFrom(tf.make_tensor_proto(value.numpy()))
        return response

    async def handle_rest(self, request: web.Request) -> web.Response:
        body = await request.json()
        inputs = {key: tf.constant(value) for key, value in body["inputs"].items()}
        outputs = self.model.signatures[body["signature_name"]](**inputs)
        return web.json_response({"outputs": {k: v.numpy().tolist() for k, v in outputs.items()}})


async def main(directory: str) -> None:
    servicer = PlainServicer(directory)
    server = grpc.server(ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", -1)])
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    application = web.Application(client_max_size=2**30)
    application.router.add_post("/{path:.*}", servicer.handle_rest)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"gRPC on 127.0.0.1:{port}, REST on 127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
