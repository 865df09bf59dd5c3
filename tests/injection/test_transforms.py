"""`decouple` under torch.func, and beside code that was compiled without it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, grad_and_value, jacrev, vjp, vmap

import sg

X, Y = torch.linspace(-1, 1, 24).reshape(6, 4), torch.arange(6) % 3


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3))


def loss_of(net, weights):
    with net.conditioned_on(Y):
        return F.cross_entropy(functional_call(net, weights, (X,)), Y)


def by_backward(net, weights):
    leaves = {name: each.clone().requires_grad_() for name, each in weights.items()}
    loss_of(net, leaves).backward()
    return {name: each.grad for name, each in leaves.items()}


def by_grad(net, weights):
    return grad(lambda each: loss_of(net, each))(weights)


def by_vjp(net, weights):
    return vjp(lambda each: loss_of(net, each), weights)[1](torch.ones(()))[0]


@pytest.mark.parametrize("differentiate", [by_backward, by_grad, by_vjp])
@pytest.mark.parametrize("predictor", ["critic", "mlp"])
def test_other_weights_give_the_gradients_of_a_network_that_holds_them(predictor, differentiate):
    net = sg.decouple(layers(), ["1", "3"], example=X, num_classes=3, predictor=predictor)
    net.injectors["1"].register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))
    other = copy.deepcopy(net)
    for each in other.parameters():
        each.data += 0.1 * torch.randn_like(each)
    with other.conditioned_on(Y):
        F.cross_entropy(other(X), Y).backward()
    found = differentiate(net, {name: each.detach() for name, each in other.named_parameters()})
    torch.testing.assert_close(found, {name: each.grad for name, each in other.named_parameters()})


@pytest.mark.parametrize(
    "use",
    [
        lambda net: vmap(net)(X[None]),
        lambda net: grad(lambda x: grad(lambda x: net(x).square().sum())(x).sum())(X),
        lambda net: grad_and_value(lambda x: net(x).square().sum())(X)[1].backward(),
        lambda net: jacrev(net)(X),
    ],
)
def test_other_transforms_are_refused_but_work_in_eval_mode(use):
    net = sg.decouple(layers(), "1", example=X)
    with pytest.raises(sg.UsageError, match="eval mode"):
        use(net)
    use(net.eval())


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("compiled_first", ["itself", "a twin"])
def test_code_that_was_compiled_without_the_cuts_is_not_reused(compiled_first):
    def first_gradient(model):
        model.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        return next(model.parameters()).grad

    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        model = layers()
        compiled = torch.compile(model, backend="eager")
        if compiled_first == "itself":
            assert first_gradient(compiled).any()
        sg.decouple(model, "1", example=X, predictor="linear")
        assert first_gradient(torch.compile(layers(), backend="eager")).any()
        # A new regressor predicts zero.
        assert not first_gradient(compiled).any()
