import numpy as np
import pytest
import torch

from glassrun._torch.digests import content_digest


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "complex64"])
def test_an_array_has_the_digest_of_a_tensor_with_its_values(dtype):
    array = (np.arange(12) % 5).astype(dtype).reshape(3, 4)
    for part in (array, array.T, array[:, ::2], array[:0], array[1, 2]):
        assert content_digest(part) == content_digest(torch.tensor(np.array(part)))
    assert content_digest(array) != content_digest(array.T)
