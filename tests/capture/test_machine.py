import sys

import pytest

from tests.support import succeeds

LIMITED = """
import resource, sys
vars(resource).pop("prlimit", None)  # Python lacks it if it was built for an old glibc, as some of conda's are.
import psutil
from lightning_layerprof._capture.machine import room_bytes

kind, used = getattr(resource, sys.argv[1]), getattr(psutil.Process().memory_info(), sys.argv[2])
resource.setrlimit(kind, (used + 100 * 2**20, resource.getrlimit(kind)[1]))
print(room_bytes() / 2**20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's limits are read")
@pytest.mark.parametrize(("limit", "usage"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_the_room_is_what_a_limit_of_the_process_leaves(limit, usage):
    assert float(succeeds("-c", LIMITED, limit, usage).stdout) == pytest.approx(100, abs=2)
