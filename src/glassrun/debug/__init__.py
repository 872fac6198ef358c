"""Questions to put to a training program, before it runs and afterwards.

`__init__.pyi` lists the exports. Each loads on first use.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
