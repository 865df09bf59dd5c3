"""Hooks on the engine's injectors, on ranks."""

import torch

from sg.engine.executors import Distributed
from tests.networks import assert_same_weights, batches, engine_for, network

DATA = batches(6)


def with_noise(rank):
    def trained(executor):
        with engine_for(network(), DATA, executor=executor) as engine:
            for injector in engine.injectors.values():
                injector.register_full_backward_pre_hook(lambda _, grads: (torch.randn_like(grads[0]),))
            engine.run(DATA)
            engine.state_dict()
        return engine.model

    assert_same_weights(trained(Distributed(60)), trained("serial"), exact=True)


def test_a_hook_that_draws_gives_the_serial_result(trio):
    trio.call(with_noise)
