import numpy as np
import pytest
import torch

from training.devices import training_on
from training.errors import TrainingError

CPU = torch.device("cpu")


def fill_a_gpu(size):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, fill_a_gpu])
def test_running_out_of_memory_names_the_cure(allocate):
    with pytest.raises(TrainingError, match="ran out of memory; lower --batch-size"), training_on(CPU):
        allocate(1 << 58)  # more than any address space, so nothing is touched


def test_no_other_error_is_blamed_on_memory():
    with pytest.raises(RuntimeError, match="size"), training_on(CPU):
        torch.ones(2) + torch.ones(3)
