import pytest

from glassrun import GlassrunError
from glassrun._torch.devices import pick_device


@pytest.mark.parametrize("name", ["gpu", "meta", "opengl"])
def test_a_device_that_pytorch_cannot_compute_on_is_refused(name):
    with pytest.raises(GlassrunError, match="Use cpu, cuda"):
        pick_device(name)
