import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file

from glassrun import GlassrunError
from glassrun._runs.tensor_files import (
    _DTYPES,
    file_checksum,
    file_chunks,
    pack,
    read_tree,
    write_file,
)


def test_safetensors_reads_every_type_and_layout(tmp_path):
    tensors = {str(dtype): torch.tensor([0, 1, 1]).to(dtype) for dtype in _DTYPES}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}
    tensors |= {"turned": torch.rand(2, 3).T, "column": torch.rand(1, 3)[:, 1]}
    checksum = write_file(tmp_path / "f", file_chunks(pack(tensors)))
    toys.assert_identical(load_file(tmp_path / "f"), tensors)
    assert file_checksum(tmp_path / "f") == checksum


def test_nested_state_keeps_its_types(tmp_path):
    plain = {1: (None, "a", b"\0"), "1": {2**70}, (1, 2): [-float("inf"), True, {"tensor": "x"}]}
    tree = {
        "plain": plain,
        "array": np.arange(3, dtype="uint32"),
        0: torch.ones(1),
        "0": torch.zeros(1),
    }
    write_file(tmp_path / "f", file_chunks(pack(tree)))
    back = read_tree(tmp_path / "f")
    assert (back["plain"], back[0].item(), back["0"].item()) == (plain, 1, 0)
    np.testing.assert_array_equal(back["array"], tree["array"], strict=True)


def test_what_would_need_pickle_is_refused_by_name():
    with pytest.raises(GlassrunError, match="hooks/mine/clock, a object"):
        pack({"hooks": {"mine": {"clock": object()}}})
