"""Collective communication on GPU and host memory.

`Communicator` takes NumPy arrays and other DLPack tensors. PyTorch finds its backend by itself:
call `torch.distributed.init_process_group("rlx")`.
"""

from ._communicator import Communicator, unique_id
from ._errors import Error, Result
from ._library import nccl_library, version
from ._request import Request

__all__ = ["Communicator", "Error", "Request", "Result", "nccl_library", "unique_id", "version"]
