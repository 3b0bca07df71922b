"""Small tensor subclasses of each kind, for the tests."""

import torch


class Scaled(torch.Tensor):
    """Keeps its values in an inner tensor, and can do nothing but detach."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], {"scale": self.scale}

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Scaled(inner["codes"], context["scale"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        if function is torch.ops.aten.detach.default:
            return cls(arguments[0].codes, arguments[0].scale)
        raise NotImplementedError(function)


class Boxed(torch.Tensor):
    """Keeps its values in an attribute, and has no __tensor_flatten__."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        raise NotImplementedError(function)


class Watched(torch.Tensor):
    """Has memory of its own, and sees every operation."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        with torch._C._DisableTorchDispatch():
            return function(*arguments, **(keywords or {}))


class Labelled(torch.Tensor):
    """Is an ordinary tensor with an attribute."""
