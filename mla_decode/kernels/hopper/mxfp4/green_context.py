"""How many SMs a stream may use. torch knows only the device's count, which MPS limits do lower."""

import ctypes
import functools

_SM_RESOURCE = 1  # CU_DEV_RESOURCE_TYPE_SM
_INVALID_CONTEXT = 201  # which says that this thread has none yet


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
    handle, context = ctypes.c_void_p(stream), ctypes.c_void_p()
    error = driver.cuStreamGetCtx(handle, ctypes.byref(context))
    if error == _INVALID_CONTEXT or (not error and context.value in (primary, None)):
        return None
    resource = _Resource()
    if error:  # CUDA 12 refuses that question of a green context's stream
        error = driver.cuStreamGetGreenCtx(handle, ctypes.byref(context))
        get_resource = driver.cuGreenCtxGetDevResource
    else:
        get_resource = driver.cuCtxGetDevResource
    if error := error or get_resource(context, ctypes.byref(resource), _SM_RESOURCE):
        raise RuntimeError(f"CUDA cannot say how many SMs the current stream has: error {error}")
    return resource.sms or None
