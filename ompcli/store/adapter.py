"""Makes any working module take float32 batches of any size, and give N x classes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, has_torch_function

from ompcli.core.draws import own_stream
from ompcli.core.errors import InputError, first_line
from ompcli.store.logits import logits_in, two_logits

_USUAL_BATCHES = (2, 1, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 25, 32, 50, 64, 100, 128, 200, 256)
_MOST_PIXELS = 2**21
"""Of a batch that is run only to see whether its size is the one that a module takes."""


class Adapter(nn.Module):
    """A batch that the module fails on is run in parts of a size that has worked."""

    like: Tensor
    """Empty. It has the module's device and precision, and follows it through `to`."""

    def __init__(self, module: nn.Module, like: Tensor, images: Tensor, size: int) -> None:
        """Raise the module's own error, unless it takes `size` such images."""
        super().__init__()
        self.module = module
        self.register_buffer("like", like, persistent=False)
        self._worked, self._failed, self._maps = {size}, set[int](), False
        self.width = 0
        """The scores that it gives for an image."""
        self.width = self._once(_repeated(images, size)).shape[1]
        self._maps = size != 2 and self._can_map(_repeated(images, size + 1), size)

    def forward(self, images: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._once(images)
        count = len(images)
        if count not in self._failed:
            try:
                # A copy, since the module may change its input before it fails.
                logits = self._once(images if count in self._worked else images.clone())
            except Exception as error:  # It is the user's own code.
                if count in self._worked or isinstance(error, torch.OutOfMemoryError):
                    raise
            else:
                self._worked.add(count)
                return logits
        size = max((size for size in self._worked if size < count), default=min(self._worked))
        # What watches each operation, as BPDA does, needs plain tensors.
        logits = self._in_parts(images, size, self._maps and not has_torch_function((images,)))
        self._failed.add(count)
        return logits

    @property
    def has_failed_on_one(self) -> bool:
        """Whether a single image has had to be run among copies of itself."""
        return 1 in self._failed

    def _once(self, images: Tensor) -> Tensor:
        inputs = images if _kind(images) == _kind(self.like) else images.to(self.like)
        logits = logits_in(self.module(inputs), images.shape[0], self.module)
        if self.width not in (0, logits.shape[1]):
            raise InputError("the network's number of classes changes with the size of its batch")
        return logits if _kind(logits) == _kind(images) else logits.to(images)

    def _in_parts(self, images: Tensor, size: int, mapped: bool) -> Tensor:
        parts = _repeated(images, -(-len(images) // size) * size).unflatten(0, (-1, size))
        if mapped:
            return torch.vmap(self._once)(parts).flatten(0, 1)[: len(images)]
        return torch.cat([self._once(part.clone()) for part in parts])[: len(images)]

    def _can_map(self, images: Tensor, size: int) -> bool:
        """Whether `vmap` runs all parts at once, to the same logits and with a gradient."""
        with suppress(Exception), torch.enable_grad():  # It is the user's own code.
            mapped = self._in_parts(images := images.detach().requires_grad_(), size, True)
            torch.autograd.grad(mapped.sum(), images)
            return torch.allclose(mapped, self._in_parts(images, size, False), 1e-4, 1e-5)
        return False


class TwoClasses(nn.Module):
    """A module whose one output is class 1's logit or probability."""

    def __init__(self, module: nn.Module, probability: bool, skips_sigmoid: bool = False) -> None:
        super().__init__()
        self.module, self.probability, self.skips_sigmoid = module, probability, skips_sigmoid

    def forward(self, images: Tensor) -> Tensor:
        with _WithoutSigmoid() if self.skips_sigmoid else nullcontext():
            output = self.module(images)
        return torch.cat([1 - output, output], 1) if self.probability else two_logits(output)


class _WithoutSigmoid(TorchFunctionMode):
    """Leaves out the sigmoid of one value per image, which rounds a confident answer to 1."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_sigmoid = getattr(func, "__name__", "").startswith("sigmoid")
        if is_sigmoid and args and args[0].shape[1:].numel() == 1:
            return args[0]
        return func(*args, **(kwargs or {}))


def adapted(module: nn.Module, images: Tensor, batch: int | None = None) -> tuple[nn.Module, int]:
    """Return a module that is in evaluation mode as a classifier, and its number of classes.

    Args:
        batch: The size of batch that the module is known to take.

    Raises:
        InputError: It is no classifier of these images.
    """
    with own_stream(images.device, 0), torch.no_grad():
        adapter = any_batch(module, images, batch)
        if adapter.width > 1:
            return adapter, adapter.width
        if not gives_probability(adapter, images):
            return TwoClasses(adapter, probability=False), 2
        inner = TwoClasses(adapter, probability=False, skips_sigmoid=True)
        if torch.allclose(inner(images.clone()).softmax(1)[:, 1:], adapter(images.clone()), 1e-3):
            return inner, 2
        return TwoClasses(adapter, probability=True), 2


def any_batch(module: nn.Module, images: Tensor, batch: int | None = None) -> Adapter:
    """Return the adapter of the first precision and size of batch that the module takes."""
    tensors = [t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point()]
    home = tensors[0].device if tensors else torch.device("cpu")
    kinds = [(home, torch.float32), *map(_kind, tensors), _kind(images)]
    sizes = [n for n in _USUAL_BATCHES if n <= max(2, _MOST_PIXELS // images[0, 0].numel())]
    stated = [getattr(layer, "batch_size", None) for layer in module.modules()]
    errors = []
    for size in [batch] if batch else [*sizes, *{n for n in stated if isinstance(n, int)}]:
        for device, dtype in dict.fromkeys(kinds):
            try:
                return Adapter(module, torch.empty(0, device=device, dtype=dtype), images, size)
            except Exception as error:  # It is the user's own code.
                errors.append(error)
    if refusal := next((error for error in errors if isinstance(error, InputError)), None):
        raise refusal from None
    shape = "x".join(map(str, images.shape[1:]))
    raise InputError(f"the network cannot take {shape} images: {first_line(errors[0])}") from None


def gives_probability(module: nn.Module, images: Tensor) -> bool:
    """Whether its one output stays in 0 to 1, even on inputs far larger than any image."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(images[:1].shape, generator=generator).to(images)
    some = torch.cat([images, noise, noise.round(), 0 * noise, 0 * noise + 1])
    for scale in (1, 30, -30, 1000, -1000):
        with suppress(Exception):  # It may refuse what is no image.
            output = module(scale * some)
            if ((output < 0) | (output > 1)).any():
                return False
    return True


def unwrapped(module: nn.Module) -> nn.Module:
    """Return what `torch.compile` or `DataParallel` was given, which runs as plain torch calls."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def frozen_parameters(module: nn.Module) -> frozenset[nn.Parameter]:
    return frozenset(each for each in module.parameters() if not each.requires_grad)


def freeze_in_place(module: nn.Module) -> nn.Module:
    """Return the module in evaluation mode, with no gradients for its weights."""
    try:
        module.eval()
    except NotImplementedError:  # It holds a program of torch.export, whose mode is fixed.
        for layer in module.modules():
            layer.training = False
    for parameter in module.parameters():
        if parameter.is_leaf and not nn.parameter.is_lazy(parameter):
            parameter.requires_grad_(False)
    return module


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Keep BatchNorm from learning, and autograd from saving what only the weights need."""
    modes = {layer: getattr(layer, "training", False) for layer in module.modules()}
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        freeze_in_place(module)
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
        for parameter in trained:
            parameter.requires_grad = True
        # Within the caller's autocast, casts of the frozen weights would be reused without a graph.
        torch.clear_autocast_cache()


def _kind(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
    return tensor.device, tensor.dtype


def _repeated(images: Tensor, count: int) -> Tensor:
    """Return a new, contiguous batch of `count`: the images, over and over."""
    return torch.cat([images] * -(-count // len(images)))[:count].contiguous()
