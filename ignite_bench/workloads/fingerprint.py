"""Telling apart models from Python, whose names say little: two partials of one function have the same."""

import hashlib

from torch import nn

from ignite_bench.options.callables import plain_value


def model_fingerprint(model: nn.Module) -> str:
    """Covers layers, shapes, settings and the code of the user's own `forward`s, but not the weights' values."""
    facts: list[object] = []
    for name, module in model.named_modules():
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        facts += [name, type(module).__name__, module.extra_repr()]
        facts += [(key, tuple(tensor.shape), tensor.requires_grad) for key, tensor in tensors]
        if not type(module).__module__.startswith("torch."):
            facts += [
                (key, plain_value(value)) for key, value in sorted(vars(module).items()) if not key.startswith("_")
            ]
            code = getattr(type(module).forward, "__code__", None)
            facts += [code.co_code, code.co_names, plain_value(code.co_consts)] if code else []
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
