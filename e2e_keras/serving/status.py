"""Request errors, with the status codes that TF Serving gives."""

from grpc import StatusCode

MAX_MESSAGE_BYTES = 1024
CODES_BY_NUMBER = {code.value[0]: code for code in StatusCode}  # TensorFlow uses the same numbers
HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class RequestError(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        truncated = message.encode(errors="replace")[:MAX_MESSAGE_BYTES]
        super().__init__(truncated.decode(errors="ignore"))
        self.code = code


class InvalidArgumentError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message)
