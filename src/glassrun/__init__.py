"""From raw data to a trained, evaluated, exported PyTorch model, with the run in plain view.

`__init__.pyi` lists the exports. Each loads on first use, so that `glassrun.records` and
`glassrun.summary` need no torch.
"""

import lazy_loader as _lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
