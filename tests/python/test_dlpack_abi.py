"""Our own declarations of DLPack, against the upstream header that PyTorch ships."""

import pathlib
import subprocess

import torch

STRUCTS = {
    ("dl_version", "DLPackVersion"): "major minor",
    ("dl_device", "DLDevice"): "device_type device_id",
    ("dl_dtype", "DLDataType"): "code bits lanes",
    ("dl_tensor", "DLTensor"): "data device ndim dtype shape strides byte_offset",
    ("dl_legacy", "DLManagedTensor"): "tensor manager_ctx deleter",
    ("dl_managed", "DLManagedTensorVersioned"): "version manager_ctx deleter flags tensor",
    ("dl_exchange", "DLPackExchangeAPI"): "older export_object borrow current_stream",
}
THEIR_FIELDS = {
    "tensor": "dl_tensor",
    "older": "header.prev_api",
    "export_object": "managed_tensor_from_py_object_no_sync",
    "borrow": "dltensor_from_py_object_no_sync",
    "current_stream": "current_work_stream",
}
CONSTANTS = {
    "DL_MAJOR": "DLPACK_MAJOR_VERSION",
    "DL_CUDA_HOST": "kDLCUDAHost",
    "DL_CUDA_MANAGED": "kDLCUDAManaged",
    "DL_ROCM_HOST": "kDLROCMHost",
    "DL_READ_ONLY": "DLPACK_FLAG_BITMASK_READ_ONLY",
    "DL_IS_COPIED": "DLPACK_FLAG_BITMASK_IS_COPIED",
    "DL_IS_PADDED": "DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED",
}
for kind in ("CPU", "CUDA", "Int", "UInt", "Float", "Bfloat", "Complex", "Bool"):
    CONSTANTS[f"DL_{kind.upper()}"] = f"kDL{kind}"
for kind in ("8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "8_e8m0fnu", "6_e2m3fn", "6_e3m2fn"):
    CONSTANTS[f"DL_F{kind.upper()}"] = f"kDLFloat{kind}"
CONSTANTS["DL_F4_E2M1FN"] = "kDLFloat4_e2m1fn"


def test_sizes_offsets_and_constants():
    equal = list(CONSTANTS.items())
    for (ours, theirs), fields in STRUCTS.items():
        equal.append((f"sizeof({ours})", f"sizeof({theirs})"))
        for field in fields.split():
            other = THEIR_FIELDS.get(field, field)
            equal.append((f"offsetof({ours}, {field})", f"offsetof({theirs}, {other})"))
            equal.append((f"sizeof((({ours} *)0)->{field})", f"sizeof((({theirs} *)0)->{other})"))
    headers = [
        pathlib.Path(torch.__file__).parent / "include/ATen/dlpack.h",
        pathlib.Path(__file__).parents[2] / "python/native/dlpack.h",
    ]
    source = "".join(f'#include "{header}"\n' for header in headers)
    source += "".join(f'_Static_assert((long){a} == (long){b}, "{a}");\n' for a, b in equal)
    subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)
