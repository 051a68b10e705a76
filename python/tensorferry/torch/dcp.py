"""A storage writer, a reader and a stager for `torch.distributed.checkpoint`."""

from .._torch.dcp.reader import Reader
from .._torch.dcp.stager import Stager
from .._torch.dcp.writer import Writer

__all__ = ["Reader", "Stager", "Writer"]
