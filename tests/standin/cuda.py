"""Fills in `torch.cuda`, and the few kernels that the CPU has no counterpart of."""

import ctypes
import sys
from contextlib import nullcontext
from itertools import product
from types import FunctionType, SimpleNamespace

import torch

DEVICES = 2
MEMORY = 80 * 2**30
library = state = None
_kernels = torch.library.Library("aten", "IMPL")


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return library.standin_exchange_device(-1) if index is None else index


class Generator:
    """A device's default generator. As on CUDA, setting it makes cuDNN's next RNN draw a new seed for its dropout."""

    def __init__(self, index):
        self.index, self.was_set = index, True

    def get_state(self):
        if state.capturing >= 0:
            raise RuntimeError("Cannot call CUDAGeneratorImpl::current_seed during CUDA graph capture.")
        rng_state = torch.get_rng_state()
        library.standin_get_rng_state(self.index, ctypes.c_void_p(rng_state.data_ptr()))
        return rng_state

    def set_state(self, rng_state):
        library.standin_set_rng_state(self.index, ctypes.c_void_p(rng_state.data_ptr()))
        self.was_set = True

    def manual_seed(self, seed):
        library.standin_seed(self.index, ctypes.c_uint64(seed))
        self.was_set = True

    def graphsafe_get_state(self):
        return Generator(self.index)


GENERATORS = tuple(map(Generator, range(DEVICES)))


class CUDAGraph:
    number = None

    def capture_begin(self, *args, **kwargs):
        self.number = library.standin_begin_capture()

    def capture_end(self):
        state.capturing = -1

    def replay(self):
        library.standin_replay(self.number)

    def __del__(self):
        if self.number is not None and not sys.is_finalizing():
            library.standin_free_graph(self.number)


class Stream(torch.Stream):
    def __new__(cls, *args, **kwargs):
        return torch.Stream(device="cuda")


def _returning(value):
    return lambda *args, **kwargs: value


def _functions():
    def exchange(device):
        return library.standin_exchange_device(device if isinstance(device, int) else index_of(device))

    properties = SimpleNamespace(name="a stand-in", major=9, minor=0, total_memory=MEMORY, multi_processor_count=1)
    return {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _returning(True)),
        **dict.fromkeys(("_lazy_init", "empty_cache", "graph_pool_handle"), _returning(None)),
        **dict.fromkeys(("set_device", "_exchange_device", "_maybe_exchange_device"), exchange),
        "_initialized": True,
        "device_count": _returning(DEVICES),
        "current_device": index_of,
        "get_device_properties": _returning(properties),
        "default_generators": GENERATORS,
        "get_rng_state": lambda device=None: GENERATORS[index_of(device)].get_state(),
        "set_rng_state": lambda rng_state, device=None: GENERATORS[index_of(device)].set_state(rng_state),
        "manual_seed": lambda seed: GENERATORS[index_of()].manual_seed(seed),
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in GENERATORS],
        "synchronize": lambda device=None: torch.accelerator.synchronize(),
        "set_sync_debug_mode": lambda mode: setattr(state, "sync_debug_mode", ["default", "warn", "error"].index(mode)),
        "memory_allocated": lambda device=None: state.allocated,
        "memory_reserved": lambda device=None: state.allocated,
        "max_memory_allocated": lambda device=None: state.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(state, "peak", state.allocated),
        "set_per_process_memory_fraction": lambda share, device=None: setattr(state, "limit", int(share * MEMORY)),
        "is_current_stream_capturing": lambda: state.capturing >= 0,
        "CUDAGraph": CUDAGraph,
        "Stream": Stream,
        "current_stream": lambda device=None: torch.accelerator.current_stream(),
        "stream": lambda stream: nullcontext(),
    }


def _distinct(value):
    """Dynamo keeps a table of torch's functions, in which none may appear twice."""
    return (lambda *args, **kwargs: value(*args, **kwargs)) if isinstance(value, FunctionType) else value


def _move_storage(storage, *, device, non_blocking=False):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage().copy_(storage)


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    return _move_storage(storage, device=storage.device) if storage.is_cuda else clone(storage)


def _check_rnn_input(rnn, x, batch_sizes, check=torch.nn.RNNBase.check_input):
    check(rnn, x, batch_sizes)
    if x.is_cuda and rnn.training and rnn.dropout and torch.backends.cudnn.enabled:
        generator = GENERATORS[x.device.index]
        if generator.was_set:
            generator.was_set = False
            torch.empty((), dtype=torch.long, device=x.device).random_()


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _with_bias(input_gates, input_bias) + _with_bias(hidden_gates, hidden_bias)
    take, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    x, h = _with_bias(input_gates, input_bias).chunk(3, 1), _with_bias(hidden_gates, hidden_bias).chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new + (x[1] + h[1]).sigmoid() * (hidden - new), new


def install(loaded):
    """Register the device, and return its counts."""
    global library, state
    library, state = loaded, loaded.standin_start().contents
    for name, value in _functions().items():
        for module in (torch.cuda.random, torch.cuda.graphs, torch.cuda):
            if module is torch.cuda or hasattr(module, name):
                setattr(module, name, _distinct(value))
    for name in ("_host_emptyCache", "_set_cached_tensors_enabled", "_cuda_CUDAAllocator_AllocatorState"):
        setattr(torch._C, name, _returning(None))
    torch.backends.cuda.is_built = _returning(True)
    torch.UntypedStorage.clone, torch.UntypedStorage.to = _clone_storage, _move_storage
    torch.nn.RNNBase.check_input = _check_rnn_input
    _kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
    _kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
    for library_name, overload in product(("cudnn", "miopen"), ("", ".Tensor")):
        _kernels.impl(f"_use_{library_name}_ctc_loss{overload}", _returning(False), "CUDA")
    return state
