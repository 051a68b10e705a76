"""The C library in one process with PyTorch: on its memory, its streams and its files."""

import ctypes
import pathlib
import sys
import tempfile
import unittest

import safetensors.torch
import torch

ferry = ctypes.CDLL(sys.argv.pop(1))
POINTER = ctypes.c_void_p
SIZE = ctypes.c_size_t


class Error(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int), ("message", ctypes.c_char * 1020))


class CopyOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", SIZE),
        ("stream", POINTER),
        ("progress", POINTER),
        ("progress_context", POINTER),
    )


def call(name, *arguments):
    error = Error()
    if getattr(ferry, name)(*arguments, ctypes.byref(error)) != 0:
        raise RuntimeError(error.message.decode())


def copy(dst, src, size):
    stream = torch.cuda.current_stream().cuda_stream
    options = CopyOptions(ctypes.sizeof(CopyOptions), stream)
    call("ferry_copy_bytes", POINTER(dst), POINTER(src), SIZE(size), ctypes.byref(options))


class BesidePyTorch(unittest.TestCase):
    def test_copies_follow_the_current_stream(self):
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            for count in (100, 10_000_000):
                for pinned in (False, True):
                    with torch.cuda.stream(stream):
                        self.check_round_trip(count, pinned)

    def check_round_trip(self, count, pinned):
        source = torch.rand(count, pin_memory=pinned)
        result = torch.zeros(count, pin_memory=pinned)
        there = torch.empty(count, device="cuda")
        torch.cuda._sleep(20_000_000)
        there.fill_(-1)
        copy(there.data_ptr(), source.data_ptr(), source.nbytes)
        torch.cuda._sleep(20_000_000)
        there *= 2
        copy(result.data_ptr(), there.data_ptr(), result.nbytes)
        self.assertTrue(torch.equal(result, source * 2))

    def test_a_file_from_the_reference_writer(self):
        names = [
            "bool",
            "uint8",
            "int16",
            "int64",
            "float16",
            "bfloat16",
            "float64",
            "complex64",
            "float8_e4m3fn",
        ]
        saved = {name: (torch.rand(333, 1001) * 9).to(getattr(torch, name)) for name in names}
        checkpoint, device = POINTER(), POINTER()
        tensors = (POINTER * len(names))()
        with tempfile.TemporaryDirectory() as folder:
            safetensors.torch.save_file(saved, pathlib.Path(folder, "model.safetensors"))
            call("ferry_checkpoint_open", folder.encode(), None, ctypes.byref(checkpoint))
        call("ferry_device_get", b"cuda", ctypes.byref(device))
        wanted = (ctypes.c_char_p * len(names))(*(name.encode() for name in names))
        call("ferry_checkpoint_load", checkpoint, device, wanted, SIZE(len(names)), None, tensors)
        ferry.ferry_checkpoint_close(checkpoint)

        ferry.ferry_tensor_view.restype = ctypes.POINTER(POINTER)  # `data` is its first field
        for name, tensor in zip(names, map(POINTER, tensors)):
            loaded = torch.empty(saved[name].nbytes, dtype=torch.uint8, device="cuda")
            copy(loaded.data_ptr(), ferry.ferry_tensor_view(tensor)[0], loaded.nbytes)
            ferry.ferry_tensor_release(tensor)
            self.assertTrue(torch.equal(loaded.cpu(), saved[name].view(torch.uint8).flatten()))


if __name__ == "__main__":
    unittest.main()
