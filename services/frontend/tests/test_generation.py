"""What a request's choices leave behind."""

import asyncio
import gc
import weakref
from unittest import mock

from tokenmill_frontend.failures import GenerationFailed
from tokenmill_frontend.generation.running_request import Generation, Strand
from tokenmill_protocol.adapters import Adapter


class FailingPool:
    def submit(self, flight):
        asyncio.get_running_loop().call_soon(flight.fail, GenerationFailed("No engine."))

    def abort(self, flights):
        pass


def test_a_failed_request_lets_go_of_its_adapter_without_a_collection():
    async def fail():
        adapter, strands = Adapter("", []), [Strand(None, None, mock.Mock())]
        try:
            with Generation(FailingPool(), strands, adapter) as generation:
                await anext(generation)
        except GenerationFailed:
            return weakref.ref(adapter)

    gc.disable()
    try:
        assert asyncio.run(fail())() is None
    finally:
        gc.enable()
