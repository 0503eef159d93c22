"""An accelerator whose memory is the CPU's, and whose rules are the strictest of CUDA's and MPS's.

Importing this claims torch's spare backend for the whole process, which autograd notices only before its first
backward pass. So only `pytest tests/devices --simulate` imports it. Kernels, autocast and memory are not simulated.
"""

from types import SimpleNamespace

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

backend_registration._setup_privateuseone_for_python_backend(rename="strict")
torch.strict.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
DEVICE = torch.device("strict:0")
COPIES = {"copy_", "_to_copy", "_copy_from"}
LOOKUPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
READS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
}


host = SimpleNamespace(may_wait=True)  # for a value from the device


class OnDevice(torch.Tensor):
    """A shell with no memory, around the host tensor that has the values."""

    @staticmethod
    def __new__(cls, values):
        if values.dtype is torch.float64:
            raise TypeError("This device has no float64.")
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        with torch.inference_mode(values.is_inference()):
            return cls._make_wrapper_subclass(cls, values.size(), device=DEVICE, **layout)

    def __init__(self, values):
        self.on_host = values

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return return_and_correct_aliasing(
            operator, args, kwargs, execute(operator, *args, **kwargs)
        )

    # Torch implements these outside its dispatcher, or refuses them for a subclass.
    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("A tensor on the device has no numpy view.")

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __format__(self, spec):
        return self.on_host.__format__(spec)

    def __repr__(self):
        return f"OnDevice({self.on_host})"


def execute(operator, *args, **kwargs):
    """Check one call against the rules, and run it on the host's values."""
    name, schema = operator.overloadpacket.__name__, operator._schema.arguments
    named = {
        parameter.name: value for parameter, value in zip(schema, args, strict=False)
    } | kwargs
    leaves_device = named.get("device") is not None and torch.device(named["device"]).type == "cpu"
    if name in COPIES:
        crosses = leaves_device or any(map(_is_on_host, named.values()))
        if crosses and named.get("non_blocking"):
            raise RuntimeError(
                "A copy with non_blocking=True may be read before it is done. Only CUDA orders it."
            )
    else:
        for parameter in schema:
            _check_operand(name, parameter, named.get(parameter.name))
    if not host.may_wait and (leaves_device or name in READS):
        raise RuntimeError(f"{name} makes the host wait for the device.")
    result = operator(*_host_side(args), **{key: _host_side(kwargs[key]) for key in kwargs})
    return result if leaves_device else _device_side(result)


def _check_operand(name, parameter, operand):
    if isinstance(operand, torch.Generator):
        raise RuntimeError(f"{name} on the device cannot draw from the host's generator.")
    if name in LOOKUPS and parameter.name == "indices":
        return  # the host's indices are copied over
    for tensor in filter(_is_on_host, operand if isinstance(operand, list | tuple) else [operand]):
        is_plain_number = tensor.ndim == 0 and not parameter.is_write
        if not is_plain_number:
            raise RuntimeError(f"{name} mixes devices: `{parameter.name}` is on the host.")


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)


def _host_side(value):
    if isinstance(value, OnDevice):
        return value.on_host
    if isinstance(value, list | tuple):
        return type(value)(map(_host_side, value))
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _device_side(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_device_side, value))
    return OnDevice(value) if isinstance(value, torch.Tensor) else value


# Calls that have no operand on the device yet, such as `torch.ones(3, device=DEVICE)`, arrive here.
_libraries = [torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten")]
_libraries[0].fallback(execute, "PrivateUse1")
_libraries[1].impl("_copy_from", lambda source, target, *_: _fill(target, source), "PrivateUse1")


def _fill(target, source):
    _host_side(target).copy_(_host_side(source))
    return target


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


def trainer_options():
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, _Accelerator())}
