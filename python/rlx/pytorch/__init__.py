"""The "rlx" backend of torch.distributed."""

from __future__ import annotations

import warnings
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store


def _create(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    import torch

    # Older ones let go of a Python Work that C++ still needs, and then wait for ever.
    if torch.__version__ < "2.7.0a0":
        raise RuntimeError(f"the rlx backend needs PyTorch 2.7 or later, not {torch.__version__}")
    from .group import Group

    return Group(store, rank, size, timeout)


def register() -> None:
    """PyTorch calls this at the end of every `import torch`, so it loads and raises nothing."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend("rlx", _create, devices=["cpu", "cuda"])
    except Exception as error:
        warnings.warn(f"rlx cannot register with this PyTorch: {error}", stacklevel=2)
