"""Out-of-memory errors in the words of each library, and wrapped in other errors."""

import pytest
import torch

import ckpt


def size_that_is_left(directory, fail):
    def run(part):
        if part.size > 2:
            fail()

    with ckpt.Manager(directory) as manager:
        manager.track(weights=torch.zeros(1))
        at = manager.resume()
        manager.run_micro_batches(at, 8, run)
        at.advance(8)
        return manager.micro_batch_size


def raising(error):
    def fail():
        raise error

    return fail


def allocate_too_much(rows: int = 1 << 50):
    return torch.empty(rows)


@pytest.mark.parametrize(
    "words",
    [
        "CUDA driver error: out of memory",
        "HIP error: out of memory\nHIP kernel errors might be asynchronously reported",
        "Triton Error [CUDA]: out of memory",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Allocation on device 0 would exceed allowed memory. (out of memory)",
    ],
)
def test_the_words_of_each_library_are_known(tmp_path, words):
    assert size_that_is_left(tmp_path, raising(RuntimeError(words))) == 2


def as_the_cause():
    raise ValueError("the step has failed") from torch.OutOfMemoryError("no room")


def while_handling_it():
    try:
        allocate_too_much()
    except RuntimeError:
        {}["cleanup"]


def in_torchscript():
    torch.jit.CompilationUnit("def allocate(rows: int):\n  return torch.empty(rows)\n").allocate(1 << 50)


def in_a_compiler():
    def backend(_graph, _inputs):
        raise torch.OutOfMemoryError("no room")

    torch.compiler.reset()
    torch.compile(torch.sin, backend=backend)(torch.ones(1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("fail", [as_the_cause, while_handling_it, in_torchscript, in_a_compiler])
def test_a_wrapped_error_is_found(tmp_path, fail):
    assert size_that_is_left(tmp_path, fail) == 2


def test_other_errors_pass_through(tmp_path):
    with pytest.raises(RuntimeError, match="the dataset"):
        size_that_is_left(tmp_path, raising(RuntimeError("the dataset was read out of memory order")))


def test_an_error_whose_traceback_quotes_the_words_passes_through(tmp_path):
    def fail():
        raise KeyError("label")  # Its traceback shows this line: CUDA out of memory

    with pytest.raises(KeyError):
        size_that_is_left(tmp_path, fail)


def test_an_error_that_was_being_handled_before_the_step_is_no_cause(tmp_path):
    try:
        allocate_too_much()
    except RuntimeError:
        with pytest.raises(KeyError):
            size_that_is_left(tmp_path, raising(KeyError("label")))
