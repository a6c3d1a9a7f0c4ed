"""Turns on Triton's interpreter, and mends two places where it differs from a GPU."""

import os

import numpy as np
import torch


def use_if_there_is_no_gpu():
    if torch.cuda.is_available():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    floats = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
    floats[tl.float8e4nv] = torch.float8_e4m3fn

    def through_torch(original):
        """Its own float conversions truncate, and misround fp8."""

        def cast(builder, source, target, *rest):
            if source.dtype.scalar not in floats or target.scalar not in floats:
                return original(builder, source, target, *rest)
            raw = torch.from_numpy(np.array(source.data).reshape(-1).view(np.uint8))
            values = raw.view(floats[source.dtype.scalar]).float().to(floats[target.scalar])
            data = values.view(torch.uint8).numpy().view(interpreter._get_np_dtype(target.scalar))
            return interpreter.TensorHandle(data.reshape(source.data.shape), target.scalar)

        return cast

    builder = interpreter.InterpreterBuilder
    builder.cast_impl = through_torch(builder.cast_impl)
    builder.create_fp_to_fp = through_torch(builder.create_fp_to_fp)

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        """Triton 3.6 calls int() on arrays, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index
