from tests.builders import GPU, node, pod
from tests.control_plane.chart import as_installed
from tests.serving import serving


def test_serve_sees_everything_under_its_role(plane, admin):
    admin.create(node("n1", {GPU: 2}), pod("p", "n1", {GPU: 1}))
    with serving("--kubeconfig", as_installed(plane, "serve")) as server:
        report = server.api("report")
    assert (report["complete"], report["warnings"], report["totals"]["allocated"]) == (True, [], 1)
