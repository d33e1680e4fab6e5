"""Records a function of tensors as a CUDA graph, so that one launch replays all its kernels."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

# Their layers keep no Python state that changes from call to call.
_KNOWN_LIBRARIES = "torch", "torchslim", "torchvision", "timm"


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def runs_python_of_its_own(*modules: nn.Module) -> bool:
    """Whether these hold hooks, layers or functions of a user's.

    A graph replays only kernels, so a counter or a random number in such code would stand still.
    """
    for layer in (layer for module in modules for layer in module.modules()):
        hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks
        code = layer.forward, getattr(layer, "function", layer.forward)  # A loss or an activation.
        homes = {(getattr(each, "__module__", None) or "").split(".")[0] for each in code}
        if any(hooks) or layer._backward_pre_hooks or not homes <= set(_KNOWN_LIBRARIES):
            return True
    return False


class CapturedFunction:
    """Calls `function` by replaying its recording. Its results are overwritten by the next call."""

    def __init__(self, function: Callable[[Any], Any], example: Any, stream: Any) -> None:
        """`stream` is the one that `warm_up` returned."""
        self._function, self._signature = function, _signature(example)
        self._inputs = pytree.tree_map_only(Tensor, Tensor.clone, example)
        self._graph, self._results = record(lambda: function(self._inputs), stream)

    def __call__(self, inputs: Any) -> Any:
        if _signature(inputs) != self._signature:  # A user's batches may vary in shape.
            return self._function(inputs)
        for buffer, value in zip(*map(pytree.tree_leaves, (self._inputs, inputs)), strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value)
        self._graph.replay()
        return self._results

    def close(self) -> None:
        """Frees the graph. NCCL cannot shut down while one holds its operations."""
        self._graph.reset()


def warm_up(function: Callable[[], Any]) -> Any:
    """Runs `function` on a new stream, so that no kernel is compiled or tuned in a capture there.

    It raises if `function` waits for the device: a capture that fails can leave CUDA unusable.
    """
    stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
        try:
            function()
            torch.cuda.set_sync_debug_mode("error")
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            stream.synchronize()
    return stream


def record(function: Callable[[], Any], stream: Any) -> tuple[Any, Any]:
    """Captures `function` without running it. Returns the graph, and the results that it fills."""
    graph = torch.cuda.CUDAGraph()
    # Loader threads may call CUDA meanwhile, which the default mode forbids.
    capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with torch.cuda.stream(stream), capturing:  # The outer one is undone if the capture fails.
        return graph, function()


def _signature(inputs: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.dtype), inputs)
