"""Real PyTorch tensors and kernels, through the C library. `ci/gpu` runs it with each allocator."""

import ctypes
import os
import sys
import unittest
from contextlib import contextmanager
from ctypes import Structure, byref, c_char_p, c_double, c_size_t, c_uint32, c_uint64, c_void_p

import torch

BT = ctypes.CDLL(os.path.abspath(sys.argv.pop(1)))
BT.bt_last_error.restype = c_char_p
# Clock cycles for a kernel of about a second.
LONG_KERNEL = 2_000_000_000
NOTHING_TO_RELEASE = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: None)


class Key(Structure):
    _fields_ = (("name", c_char_p), ("name_len", c_size_t), ("number", c_uint64))


class Request(Structure):
    _fields_ = (("owner", c_uint32), ("key", Key), ("options", c_uint64 * 15))


class Memory(Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("segments", ctypes.POINTER(c_size_t)),
        ("count", c_size_t),
        ("stream", c_void_p),
    )


def check(status):
    if status != 0:
        raise RuntimeError(BT.bt_last_error().decode())


def segments(*pairs, stream=None):
    flat = [number for pair in pairs for number in pair]
    return Memory(1, (c_size_t * len(flat))(*flat), len(pairs), stream)


def memory(*tensors):
    pairs = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    return segments(*pairs, stream=torch.cuda.current_stream().cuda_stream)


def open_rank(rank):
    transport = c_void_p()
    check(BT.bt_open_manual((c_char_p * 2)(b"backend=host"), rank, 0, byref(transport)))
    return transport


class Tests(unittest.TestCase):
    def setUp(self):
        self.owner, self.reader, address = open_rank(0), open_rank(1), c_char_p()
        self.addCleanup(BT.bt_close, self.owner)
        self.addCleanup(BT.bt_close, self.reader)
        check(BT.bt_address(self.owner, byref(address)))
        check(BT.bt_connect(self.reader, 0, address))

    def publish(self, source):
        buffer = c_void_p()
        check(BT.bt_buffer_snapshot(self.owner, byref(source), byref(buffer)))
        check(BT.bt_publish_buffer(self.owner, Key(), c_uint64(0), buffer))

    @contextmanager
    def fetching(self, target):
        future, size = c_void_p(), c_size_t(ctypes.sizeof(Request))
        arguments = (byref(Request()), byref(target), NOTHING_TO_RELEASE, None, byref(future))
        check(BT.bt_fetch_into_device_sized(self.reader, *arguments, size))
        try:
            yield
            check(BT.bt_future_wait(future, c_double(30), None))
        finally:
            BT.bt_future_free(future)

    def fetch(self, target):
        with self.fetching(target):
            pass

    # It runs first, so the ring is pinned in a context that then goes.
    def test_a_context_of_the_programs_own_can_be_destroyed(self):
        cuda, size = ctypes.CDLL("libcuda.so.1"), c_size_t(9 << 20)
        self.assertEqual(cuda.cuInit(0), 0)
        for fill in (1, 2):
            context, first, second = c_void_p(), c_uint64(), c_uint64()
            host = ctypes.create_string_buffer(size.value)
            self.assertEqual(cuda.cuCtxCreate_v2(byref(context), 0, 0), 0)
            self.assertEqual(
                [cuda.cuMemAlloc_v2(byref(it), size) for it in (first, second)], [0, 0]
            )
            self.assertEqual(cuda.cuMemsetD8_v2(first, fill, size), 0)
            self.publish(segments((first.value, size.value)))
            self.fetch(segments((second.value, size.value)))
            self.assertEqual(cuda.cuMemcpyDtoH_v2(host, second, size), 0)
            self.assertEqual(host.raw.count(fill), size.value)
            self.assertEqual(cuda.cuCtxDestroy_v2(context), 0)

    def test_a_models_tensors_arrive(self):
        def layers():
            shapes = [(4096, 4099), (7,), (0,), (3000, 5000)]
            return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]

        theirs, ours = layers(), layers()
        self.publish(memory(*theirs))
        self.fetch(memory(*ours))
        self.assertTrue(all(map(torch.equal, theirs, ours)))

    def test_transfers_follow_the_streams_kernels(self):
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                source, target = torch.zeros(2, 10_000_000, device="cuda")
                torch.cuda._sleep(LONG_KERNEL // 10)
                source.fill_(3)
                self.publish(memory(source))
                torch.cuda._sleep(LONG_KERNEL // 10)
                target.fill_(4)
                self.fetch(memory(target))
                self.assertTrue(bool((target == 3).all()))

    def test_transfers_do_not_wait_for_another_streams_kernel(self):
        source, target = torch.randn(2, 50_000_000, device="cuda")
        idle, ended = torch.cuda.Stream(), torch.cuda.Event()
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * LONG_KERNEL)
        ended.record()
        with torch.cuda.stream(idle):
            self.publish(memory(source))
            self.fetch(memory(target))
        self.assertFalse(ended.query())
        self.assertTrue(torch.equal(source, target))

    def test_a_fetch_goes_on_beside_a_graph_capture_but_cannot_be_captured(self):
        source, target, counter = torch.randn(3, 10_000_000, device="cuda")
        self.publish(memory(source))
        graph, capturing = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        counter.zero_().add_(1)
        torch.cuda.synchronize()
        torch.cuda._sleep(LONG_KERNEL // 10)
        with self.fetching(memory(target)), torch.cuda.stream(capturing):
            graph.capture_begin()
            counter.add_(1)
            with self.assertRaisesRegex(RuntimeError, "cannot be captured"):
                self.publish(memory(source))
            # Long enough for the fetch to end meanwhile.
            ctypes.CDLL(None).usleep(500_000)
            graph.capture_end()
        graph.replay()
        self.assertTrue(torch.equal(source, target) and bool((counter == 2).all()))

    def test_host_tensors_and_ranges_past_the_allocators_memory_are_refused(self):
        for host in (torch.zeros(100), torch.zeros(100).pin_memory()):
            with self.assertRaisesRegex(RuntimeError, "not device memory"):
                self.publish(memory(host))
        tensor = torch.zeros(10_000_000, device="cuda")
        with self.assertRaisesRegex(RuntimeError, "past their allocation"):
            self.publish(segments((tensor.data_ptr(), 8 << 30)))


if __name__ == "__main__":
    unittest.main()
