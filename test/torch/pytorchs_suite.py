"""Runs distributed_test.py from PyTorch's wheel on CPU ranks: every test that it runs for Gloo.

pytorchs_suite.py BACKEND RANKS [unittest's arguments]
"""

import multiprocessing
import os
import sys
import unittest

backend, ranks = sys.argv.pop(1), sys.argv.pop(1)
# The suite chooses its tests by this name as it is imported, and knows only PyTorch's back ends.
os.environ.update(BACKEND="gloo", WORLD_SIZE=ranks, GLOO_SOCKET_IFNAME="lo")

import onehop  # noqa: E402, F401
import torch._dynamo  # noqa: E402, F401 (Or every rank of every test would import it.)
from torch.testing._internal import common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

os.environ["BACKEND"] = distributed_test.BACKEND = backend
common_utils.SEED = 1234


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, name, pipe):
        if name.startswith("test_accumulate_gradients"):
            # These make a CPU model only under this name. The process group stays what it is.
            distributed_test.BACKEND = "gloo"
        assert torch.distributed.get_backend() == backend
        super().run_test(name, pipe)


if __name__ == "__main__":
    unittest.main(defaultTest="Suite", verbosity=2)
