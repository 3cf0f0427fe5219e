"""Models with a mistake in a backward pass."""

from typing import NamedTuple

import torch
from torch import nn
from torch.autograd import Function

from tests.gradients.correct import Net, classify, labelled, mlp


class Tampered(Function):
    """The identity, whose gradient goes through `tamper`."""

    @staticmethod
    def forward(ctx, x, tamper):
        ctx.tamper = tamper
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.tamper(grad), None


def tampering(tamper):
    return Net(lambda _, x: Tampered.apply(x, tamper))


def scale_entry(index, factor):
    def tamper(grad):
        grad = grad.clone()
        grad[index] *= factor
        return grad

    return tamper


def with_backward(name, function, backward):
    """Return a module that computes `function(x)` and whose gradient is `backward(x, grad)`."""

    def forward(ctx, x):
        ctx.save_for_backward(x)
        return function(x)

    methods = {"forward": forward, "backward": lambda ctx, grad: backward(*ctx.saved_tensors, grad)}
    apply = type(name, (Function,), {key: staticmethod(method) for key, method in methods.items()}).apply
    return Net(lambda _, x: apply(x))


class Bug(NamedTuple):
    """A builder of a layer that is wrong, and the class to blame."""

    layer: object
    culprit: str


def planted(name, function, backward):
    return Bug(lambda: with_backward(name, function, backward), name)


def hooked():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, grad_in, grad_out: (grad_in[0] * 1.5,))
    return layer


def tanh_gelu_slope(x, grad):
    return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")


BUGS = {
    "doubled": Bug(lambda: tampering(lambda g: 2 * g), "Tampered"),
    "negated": Bug(lambda: tampering(lambda g: -g), "Tampered"),
    "a_thousandth_too_large": Bug(lambda: tampering(lambda g: 1.001 * g), "Tampered"),
    "zeroed": Bug(lambda: tampering(torch.zeros_like), "Tampered"),
    "returns_none": Bug(lambda: tampering(lambda g: None), "Tampered"),
    "off_by_one": Bug(lambda: tampering(lambda g: g.roll(1, 1)), "Tampered"),
    "last_sample_dropped": Bug(lambda: tampering(scale_entry(-1, 0)), "Tampered"),
    "clipped": Bug(lambda: tampering(lambda g: g.clamp(-0.01, 0.01)), "Tampered"),
    "nan": Bug(lambda: tampering(scale_entry((0, 0), torch.nan)), "Tampered"),
    "chain_rule_forgotten": planted("Sine", torch.sin, lambda x, g: x.cos()),
    "input_taken_for_output": planted("Sigmoid", torch.sigmoid, lambda x, g: g * x * (1 - x)),
    "softmax_diagonal_only": planted(
        "Softmax", lambda x: x.softmax(1), lambda x, g: g * x.softmax(1) * (1 - x.softmax(1))
    ),
    "norm_with_constant_statistics": planted(
        "Norm", lambda x: x / x.norm(dim=1, keepdim=True), lambda x, g: g / x.norm(dim=1, keepdim=True)
    ),
    "relu_masked_by_the_gradient": planted("Relu", torch.relu, lambda x, g: g * (g > 0)),
    "leak_forgotten": planted("Leaky", nn.functional.leaky_relu, lambda x, g: g * (x > 0)),
    "gelu_of_the_other_kind": planted("Gelu", nn.functional.gelu, tanh_gelu_slope),
    "dropout_mask_drawn_again": planted("Drop", nn.functional.dropout, lambda x, g: nn.functional.dropout(g)),
    "straight_through_sign": planted("Sign", torch.sign, lambda x, g: g),
    "wrong_in_float32_alone": Bug(lambda: tampering(lambda g: g * (2 if g.element_size() == 4 else 1)), "Tampered"),
    "detached": Bug(lambda: Net(lambda _, x: x.detach()), "Net"),
    "one_branch_detached": Bug(lambda: Net(lambda _, x: x + x.detach().tanh()), "Net"),
    "module_hook": Bug(hooked, "Tanh"),
}


def around(layer):
    """Return a problem in which the layer is module 2, after the parameters 0.weight and 0.bias."""
    return mlp(nn.ELU(), layer), labelled(8, 6), classify
