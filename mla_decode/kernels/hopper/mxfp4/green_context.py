"""How many SMs a stream may use. torch knows only the device's count, which MPS limits do lower."""

import ctypes
import functools

_SM_RESOURCE = 1  # CU_DEV_RESOURCE_TYPE_SM


class _Resource(ctypes.Structure):
    """CUdevResource, with room for what later drivers add."""

    _fields_ = (
        ("header", ctypes.c_byte * 96),
        ("sms", ctypes.c_uint),
        ("rest", ctypes.c_byte * 412),
    )


@functools.cache
def _driver_and_primary_context(device_index: int) -> tuple[ctypes.CDLL, int | None]:
    """The calls are too short to be worth releasing the interpreter's lock for."""
    driver, context = ctypes.PyDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device_index)
    return driver, context.value


def sms_of_stream(device_index: int, stream: int) -> int | None:
    """None if the stream has the whole device. Handles are reused, so nothing is remembered."""
    driver, primary = _driver_and_primary_context(device_index)
    context = ctypes.c_void_p()
    driver.cuStreamGetCtx(ctypes.c_void_p(stream), ctypes.byref(context))
    if context.value in (primary, None):
        return None
    resource = _Resource()
    driver.cuCtxGetDevResource(context, ctypes.byref(resource), _SM_RESOURCE)
    return resource.sms or None
