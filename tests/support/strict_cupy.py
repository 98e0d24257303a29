"""A stand-in for CuPy that computes with NumPy, and fails where CuPy would.

It refuses to mix host and device arrays or those of two devices, runs out of memory, lets a failed factorisation pass
unless asked to raise, and refuses a write to pinned memory that a copy may still be reading.
"""

import operator
import sys
import threading
import weakref
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.sparse

# Each of these is in CuPy's reference. Anything else fails here, so that it is looked up before it is used.
_FUNCTIONS = (
    "arange concatenate einsum empty exp eye full log logaddexp maximum minimum ones sqrt stack where zeros zeros_like"
    " subtract"
)
_METHODS = "any argmax astype copy diagonal max mean reshape sum ravel"
_OPERATORS = "add sub mul truediv matmul pow and or"


class OutOfMemoryError(MemoryError):
    pass


class _Current(threading.local):
    device, stream, linalg = 0, None, "ignore"


class Gpu:
    """What a test can see of the device."""

    def __init__(self, memory, float64_slowdown=2):
        self.memory, self.used, self.float64_slowdown = memory, 0, float64_slowdown
        self.used_at_release = []  # whenever a stream's blocks went back to the driver
        self.uploads = []  # the dtype, size and whether it was pinned, of each
        self.streams_with_blocks = set()
        self.pinned = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def allocate(self, values):
        with self._lock:
            if self.used + values.nbytes > self.memory:
                raise OutOfMemoryError(f"Out of memory allocating {values.nbytes:,} bytes")
            self.used += values.nbytes
            self.streams_with_blocks.add(_current.stream)
        weakref.finalize(values, self._free, values.nbytes)

    def release(self, stream):
        self.streams_with_blocks.discard(stream)
        self.used_at_release.append(self.used)

    def _free(self, size):
        with self._lock:
            self.used -= size


_current, _gpu = _Current(), Gpu(1 << 40)


class DeviceArray:
    __array_ufunc__ = None

    def __init__(self, values):
        self._values, self._device = values, _current.device

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size"):
            return getattr(self._values, name)
        if name == "T":
            return DeviceArray(self._values.T)
        if name in _METHODS.split():
            return _on_device(getattr(self._values, name))
        raise AttributeError(name)

    def __reduce__(self):
        raise TypeError("A device array was about to leave its worker")

    def __len__(self):
        return len(self._values)

    def __getitem__(self, key):
        return DeviceArray(np.asarray(self._values[_unwrapped(key)]))

    def __setitem__(self, key, value):
        self._values[_unwrapped(key)] = _unwrapped(value)

    def __float__(self):
        return float(self._values)

    def __int__(self):
        return int(self._values)

    def __bool__(self):
        return bool(self._values)


def _unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("A host array was used where a device array is needed")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, DeviceArray) and value._device != _current.device:
        raise ValueError("The device where the array resides is different from the current device")
    return value._values if isinstance(value, DeviceArray) else value


def _result(values, inputs=()):
    values = np.asarray(values)
    if values.base is None and not any(values is given for given in inputs):
        _gpu.allocate(values)
    return DeviceArray(values)


def _on_device(function):
    def call(*arguments, **options):
        inputs = _unwrapped(arguments)
        result = function(*inputs, **{name: _unwrapped(value) for name, value in options.items()})
        return tuple(map(_result, result)) if isinstance(result, tuple) else _result(result, inputs)

    return call


for _name in _OPERATORS.split():
    _function = getattr(operator, f"__{_name}__")
    setattr(DeviceArray, f"__{_name}__", _on_device(_function))
    setattr(DeviceArray, f"__r{_name}__", _on_device(lambda right, left, function=_function: function(left, right)))
    setattr(DeviceArray, f"__i{_name}__", _on_device(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(DeviceArray, f"__{_name}__", _on_device(getattr(operator, _name)))


def _upload(values, dtype=None, copy=False):
    if isinstance(values, DeviceArray):
        return _result(np.array(values._values, dtype, copy=copy or None), [values._values])
    is_pinned = id(values) in _gpu.pinned
    if is_pinned:
        values.flags.writeable = False  # the copy is asynchronous
    uploaded = np.array(values, dtype)
    _gpu.uploads.append((uploaded.dtype, uploaded.nbytes, is_pinned))
    return _result(uploaded)


def _empty_pinned(shape, dtype):
    values = np.empty(shape, dtype)
    _gpu.pinned[id(values)] = values
    return values


def _cholesky(matrix):
    if matrix.dtype == np.float16:
        raise TypeError("float16 is unsupported in linalg")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        if _current.linalg == "raise":
            raise
        return np.tril(matrix)


@contextmanager
def _setting(name, value):
    before = getattr(_current, name)
    setattr(_current, name, value)
    try:
        yield value
    finally:
        setattr(_current, name, before)


class _Device:
    def __init__(self, number):
        self._entered = _setting("device", number)
        self.mem_info = _gpu.memory - _gpu.used, _gpu.memory
        self.attributes = {"SingleToDoublePrecisionPerfRatio": _gpu.float64_slowdown}

    def __enter__(self):
        return self._entered.__enter__()

    def __exit__(self, *error):
        return self._entered.__exit__(*error)


class _CsrMatrix:
    def __init__(self, arrays, shape):
        data, indices, pointers = _unwrapped(arrays)
        assert indices.dtype == pointers.dtype == np.int32
        assert data.dtype in (np.float32, np.float64)
        self._matrix = scipy.sparse.csr_matrix((data, indices, pointers), shape=shape)

    def __matmul__(self, dense):
        return DeviceArray(self._matrix @ _unwrapped(dense))


def install(monkeypatch, memory=1 << 40, devices=1, float64_slowdown=2):
    gpu = Gpu(memory, float64_slowdown)
    monkeypatch.setattr(sys.modules[__name__], "_gpu", gpu)
    cupy = _module(
        "cupy",
        ndarray=DeviceArray,
        **{name: _on_device(getattr(np, name)) for name in _FUNCTIONS.split()},
        asarray=_upload,
        array=lambda values: _upload(values, copy=True),
        asnumpy=lambda array: np.array(_unwrapped(array)),
        linalg=SimpleNamespace(
            cholesky=_on_device(_cholesky), eigh=_on_device(np.linalg.eigh), eigvalsh=_on_device(np.linalg.eigvalsh)
        ),
        cuda=SimpleNamespace(
            Device=_Device,
            Stream=lambda: _setting("stream", object()),
            runtime=SimpleNamespace(
                getDeviceCount=lambda: devices, getDeviceProperties=lambda _: {"name": b"Stand-in"}
            ),
        ),
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=gpu.release),
    )
    linalg = _module("cupyx.scipy.linalg", solve_triangular=_on_device(scipy.linalg.solve_triangular))
    sparse = _module("cupyx.scipy.sparse", csr_matrix=_CsrMatrix)
    within = _module("cupyx.scipy", linalg=linalg, sparse=sparse)
    cupyx = _module(
        "cupyx", scipy=within, errstate=lambda linalg: _setting("linalg", linalg), empty_pinned=_empty_pinned
    )
    for module in (cupy, linalg, sparse, within, cupyx):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return gpu


def _module(name, **members):
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module
