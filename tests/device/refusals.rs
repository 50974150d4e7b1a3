//! Bad input gets a clear error, and the transport goes on.

use batch_transport::device::survey_cuda;

use crate::support::*;

#[track_caller]
fn assert_refused(segments: &[(u64, usize)], words: &str) {
    assert_error(&describe(segments.to_vec()).unwrap_err(), ErrorKind::InvalidInput, words);
}

#[test]
fn host_memory_and_freed_memory_are_refused() {
    let (_turn, good, freed) = (alone(), Buffer::blank(100), allocate(4 * MIB));
    let mut host = BatchMut::zeroed(MIB).unwrap();
    let (pages, address) = (host.as_mut_ptr().cast(), host.as_ptr() as u64);
    in_context(|| ok!(cuMemFree_v2(freed)));
    for bad in [address, freed, 0, u64::MAX] {
        let words = format!("in segment 1, {bad:#x} is not device memory");
        assert_refused(&[(good.address, 100), (bad, 100)], &words);
    }
    in_context(|| ok!(cuMemHostRegister_v2(pages, MIB, CU_MEMHOSTREGISTER_PORTABLE)));
    assert_refused(&[(address, 100)], "it is pinned host memory");
    in_context(|| ok!(cuMemHostUnregister(pages)));
    Pair::open("local").check_round_trip(100);
}

#[test]
fn a_range_past_its_allocation_is_refused() {
    let (_turn, start) = (beside_others(), allocate(1000));
    assert_eq!(describe([(start, 1000), (start + 999, 1), (0, 0)]).unwrap().len(), 1001);
    assert_refused(&[(start, 1001)], "reach past their allocation, which has 1000 from there");
    assert_refused(&[(start + 999, 2)], "reach past their allocation, which has 1 from there");
    assert_eq!(describe([(start, usize::MAX)]).unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!(describe(std::iter::repeat((0, 0))).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn segments_that_overlap_may_be_read_but_not_filled() {
    let (_turn, pair, buffer) = (beside_others(), Pair::open("local"), Buffer::with(b"abcd"));
    let memory = describe([(buffer.address + 1, 3), (buffer.address, 2)]).unwrap();
    assert_eq!(*pair.owner.snapshot(&memory).unwrap(), *b"bcdab");
    let error = memory.copy_to(&mut [0; 4]).unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, "has 5 bytes, and the host memory 4");
    let unfilled = pair.reader.fetch_into_device(pair.offer("batch", 5, 1), memory).wait();
    assert_error(&unfilled.unwrap_err().error, ErrorKind::InvalidInput, "overlap");
    assert_eq!(buffer.read(), b"abcd");
}

#[test]
fn memory_that_another_fetch_has_is_refused() {
    let (_turn, pair, buffer) = (beside_others(), Pair::open("local"), Buffer::blank(100));
    let memory = || describe([(buffer.address, 100)]).unwrap();
    let request = pair.offer("batch", 100, 1);
    let first = pair.reader.fetch_into_device(request.clone().version(2), memory());
    let second = pair.reader.fetch_into_device(request.clone(), memory()).wait();
    assert_error(&second.unwrap_err().error, ErrorKind::InvalidInput, "an earlier fetch");
    drop(first);
    pair.reader.fetch_into_device(request, memory()).wait().unwrap();
}

#[test]
fn a_host_only_program_does_not_load_the_driver_and_a_survey_makes_no_context() {
    let _turn = beside_others();
    if !is_own_process(&[]) {
        return;
    }
    let is_loaded = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda.so");
    let pair = Pair::open("auto");
    pair.reader.fetch(pair.offer("batch", 3 * MIB, 1)).wait().unwrap();
    assert!(!is_loaded());
    let gpus = survey_cuda().unwrap().gpus;
    assert!(is_loaded() && !gpus.is_empty());
    assert_refused(&[(gpus.as_ptr() as u64, 1)], "not device memory");
    for gpu in 0..gpus.len() as CUdevice {
        let mut is_active = 1;
        ok!(cuDevicePrimaryCtxGetState(gpu, &mut 0, &mut is_active));
        assert_eq!(is_active, 0);
    }
}

#[test]
fn with_no_gpu_the_error_says_why_and_host_memory_works() {
    let _turn = beside_others();
    if is_own_process(&[("CUDA_VISIBLE_DEVICES", "")]) {
        for error in [survey_cuda().unwrap_err(), describe([(4096, 1)]).unwrap_err()] {
            assert_error(&error, ErrorKind::Unavailable, "cuInit gave CUDA_ERROR_NO_DEVICE");
        }
        let pair = Pair::open("host");
        assert_eq!(pair.reader.fetch(pair.offer("batch", 9, 1)).wait().unwrap().len(), 9);
    }
}

#[test]
fn a_forked_child_is_refused_and_its_parent_goes_on() {
    let (_turn, pair) = (alone(), Pair::open("local"));
    pair.check_round_trip(LONG);
    let memory = Buffer::blank(100).lend();
    let late = Request::new(0, "late").min_version(0);
    let fetch = pair.reader.fetch_into_device(late, Buffer::blank(LONG).lend());
    let (child, mut status) = (unsafe { libc::fork() }, -1);
    if child == 0 {
        let is_refused = |error: Error| error.message().contains("fork");
        let is_right = memory.copy_to(&mut [0; 100]).is_err_and(is_refused)
            && describe([(memory.owner().address, 1)]).is_err_and(is_refused)
            && fetch.wait().is_err_and(|it| is_refused(it.error));
        unsafe { libc::_exit((!is_right).into()) };
    }
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    pair.offer("late", LONG, 1);
    pattern::verify(&fetch.wait().unwrap().buffer.owner().read(), 1, 0).unwrap();
}
