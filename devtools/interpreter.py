"""Turns on Triton's interpreter, mends it where it differs from a GPU, and speeds it up."""

import os

import numpy as np
import torch


def _round_floats_through_torch(tl, interpreter):
    """Its own conversions truncate, and misround fp8."""
    floats = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
    floats[tl.float8e4nv] = torch.float8_e4m3fn

    def mend(original):
        def cast(builder, source, target, *rest):
            if source.dtype.scalar not in floats or target.scalar not in floats:
                return original(builder, source, target, *rest)
            raw = torch.from_numpy(np.array(source.data).reshape(-1).view(np.uint8))
            values = raw.view(floats[source.dtype.scalar]).float().to(floats[target.scalar])
            data = values.view(torch.uint8).numpy().view(interpreter._get_np_dtype(target.scalar))
            return interpreter.TensorHandle(data.reshape(source.data.shape), target.scalar)

        return cast

    builder = interpreter.InterpreterBuilder
    builder.cast_impl = mend(builder.cast_impl)
    builder.create_fp_to_fp = mend(builder.create_fp_to_fp)


def _multiply_in_float64(interpreter):
    """In float32, NumPy's rounding depends on a row's place in the matrix. A GPU's does not."""

    def dot(builder, left, right, addend, *_):
        product = left.data.astype(np.float64) @ right.data.astype(np.float64) + addend.data
        return interpreter.TensorHandle(product.astype(np.float32), addend.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


def _allow_tensors_as_loop_bounds(interpreter):
    """Triton 3.6 calls int() on arrays, which NumPy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _keep_comparisons_boolean(tl, interpreter):
    """It gives them their operands' type, so one that is broadcast is no mask to Triton 3.9."""
    original = interpreter.InterpreterBuilder.binary_op

    def binary_op(builder, *arguments):
        result = original(builder, *arguments)
        is_boolean = result.data.dtype == bool
        return interpreter.TensorHandle(result.data, tl.int1) if is_boolean else result

    interpreter.InterpreterBuilder.binary_op = binary_op


def _scan_whole_vectors(interpreter):
    """By doubling, as a GPU does. Its own scan calls the function once for each element."""

    def scan(self, tensors):
        (tensor,) = tensors
        data, shift = tensor.handle.data.copy(), 1
        while shift < len(data):
            pair = (self.to_tensor(part, tensor.dtype) for part in (np.roll(data, shift), data))
            data[shift:] = self.combine_fn.fn(*pair).handle.data[shift:]
            shift *= 2
        return [self.to_tensor(data, tensor.dtype)]

    interpreter.ScanOps.generic_scan = scan


def _set_up_each_module_once_per_launch(interpreter):
    """It would otherwise patch all of `tl` again at every call of a device function."""
    original, scopes = interpreter._patch_lang, {}

    def patch(fn):
        key = "tl" in fn.__globals__
        if key not in scopes:
            scopes[key] = original(fn)
        return scopes[key]

    def launch(self, *arguments, run=interpreter.GridExecutor.__call__, **keywords):
        scopes.clear()
        return run(self, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch


def use_if_there_is_no_gpu():
    if torch.cuda.is_available():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    _round_floats_through_torch(tl, interpreter)
    _multiply_in_float64(interpreter)
    _allow_tensors_as_loop_bounds(interpreter)
    _keep_comparisons_boolean(tl, interpreter)
    _scan_whole_vectors(interpreter)
    _set_up_each_module_once_per_launch(interpreter)
