"""Keep BLAS to one thread, where its own threads would only spin beside the real work."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController

_thread_pools = cache(ThreadpoolController)


def limit_blas_threads() -> AbstractContextManager:
    return _thread_pools().limit(limits=1, user_api="blas")
