import json
import subprocess
import sys

import pytest

from adapters_store.errors import UnsuitableStoreError
from adapters_store.grant import ADMIN
from tests.adapters_store.parts import outcomes

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"format_version": 2, "backbone": "of another shape"}, "format 2.*upgrade"),
        ({"backbone": {"name": "resnet50", "digest": "0" * 64}}, r"backbone resnet50 \(0+\), not"),
    ],
)
async def test_a_store_refuses_another_format_or_backbone(store, replica, root, other, cause):
    file = root / "store.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | other))
    with pytest.raises(UnsuitableStoreError, match=cause):
        await replica()


async def test_replicas_that_make_a_store_together_accept_each_others_keys(replica):
    first, *others = await outcomes(*(replica() for _ in range(4)))
    key, token = await first.keys.create(ADMIN, role="classify")
    assert [await other.keys.authenticate(token) for other in others] == [key.grant] * 3


async def test_an_unknown_scheme_is_refused(replica):
    with pytest.raises(UnsuitableStoreError, match="s3://"):
        await replica("memory:///")


def test_the_first_checks_and_the_values_that_cross_processes_need_no_torch():
    imports = "from adapters_store import backends, cluster, domain, errors, grant, keys, names, tenants"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; import sys; assert 'torch' not in sys.modules"], check=True
    )
