"""What the system tests share: hosts to run commands on, and the skip that fails in CI."""

from .hosts import Host, Process, Result
from .namespaces import Lab
from .needs import REPOSITORY, need, need_programs, need_root

__all__ = ["REPOSITORY", "Host", "Lab", "Process", "Result", "need", "need_programs", "need_root"]
