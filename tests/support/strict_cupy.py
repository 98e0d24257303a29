"""A stand-in for CuPy that computes with NumPy and, like CuPy, refuses to mix host and device arrays."""

import operator
import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.sparse

# Each of these is in CuPy's reference. Anything else fails here, so that it is looked up before it is used.
_FUNCTIONS = (
    "arange concatenate einsum empty exp eye full log logaddexp maximum minimum ones sqrt stack where zeros zeros_like"
)
_METHODS = "any argmax astype copy diagonal max mean reshape sum ravel"
_OPERATORS = "add sub mul truediv matmul pow and or"


class DeviceArray:
    __array_ufunc__ = None
    transfers = 0

    def __init__(self, values):
        self._values = values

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
    return value._values if isinstance(value, DeviceArray) else value


def _on_device(function):
    def call(*arguments, **options):
        result = function(*_unwrapped(arguments), **{name: _unwrapped(value) for name, value in options.items()})
        return tuple(map(DeviceArray, result)) if isinstance(result, tuple) else DeviceArray(np.asarray(result))

    return call


for _name in _OPERATORS.split():
    _function = getattr(operator, f"__{_name}__")
    setattr(DeviceArray, f"__{_name}__", _on_device(_function))
    setattr(DeviceArray, f"__r{_name}__", _on_device(lambda own, other, function=_function: function(other, own)))
    setattr(DeviceArray, f"__i{_name}__", _on_device(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(DeviceArray, f"__{_name}__", _on_device(getattr(operator, _name)))


def _upload(values, dtype=None, copy=False):
    if isinstance(values, DeviceArray):
        return DeviceArray(np.array(values._values, dtype, copy=copy or None))
    DeviceArray.transfers += 1
    return DeviceArray(np.array(values, dtype))


class _CsrMatrix:
    def __init__(self, arrays, shape):
        data, indices, pointers = _unwrapped(arrays)
        assert indices.dtype == pointers.dtype == np.int32
        self._matrix = scipy.sparse.csr_matrix((data, indices, pointers), shape=shape)

    def __matmul__(self, dense):
        return DeviceArray(self._matrix @ _unwrapped(dense))


def install(monkeypatch):
    cupy = _module(
        "cupy",
        **{name: _on_device(getattr(np, name)) for name in _FUNCTIONS.split()},
        asarray=_upload,
        array=lambda values: _upload(values, copy=True),
        asnumpy=lambda array: np.array(_unwrapped(array)),
        linalg=SimpleNamespace(
            **{name: _on_device(getattr(np.linalg, name)) for name in ("cholesky", "eigh", "eigvalsh")}
        ),
        cuda=SimpleNamespace(
            Device=nullcontext,
            Stream=nullcontext,
            is_available=lambda: True,
            runtime=SimpleNamespace(getDeviceCount=lambda: 1),
        ),
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda stream: None),
    )
    linalg = _module("cupyx.scipy.linalg", solve_triangular=_on_device(scipy.linalg.solve_triangular))
    sparse = _module("cupyx.scipy.sparse", csr_matrix=_CsrMatrix)
    within = _module("cupyx.scipy", linalg=linalg, sparse=sparse)
    for module in (cupy, linalg, sparse, within, _module("cupyx", scipy=within, errstate=lambda linalg: nullcontext())):
        monkeypatch.setitem(sys.modules, module.__name__, module)


def _module(name, **members):
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module
