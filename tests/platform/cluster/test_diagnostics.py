from importlib.metadata import version

from detlab.cluster.diagnostics import diagnose_nodes
from detlab.cluster.findings import ClusterCheck, NodeReport

LOCAL_VERSIONS = {"python": "3.14.8", "ray": version("ray"), "torch": "2.14.1", "timm": "1.0.32"}


def get_findings(storage="ok", mlflow="ok", **versions):
    nodes = [
        NodeReport("head", 0, 0, LOCAL_VERSIONS, "ok", "ok"),
        NodeReport("gpu", 8, 1, LOCAL_VERSIONS | versions, storage, mlflow),
    ]
    return [
        (finding.level, finding.message)
        for finding in diagnose_nodes(ClusterCheck([], "s3://b", "http://m", nodes), LOCAL_VERSIONS)
    ]


def test_diagnose_nodes_reports_version_mismatches():
    assert get_findings() == []
    assert get_findings(torch="2.12.0+cu128") == [("warning", "torch is 2.12.0+cu128 on gpu, but 2.14.1 locally.")]
    assert get_findings(torch="2.4.0") == [("error", "torch is 2.4.0 on gpu, but detlab requires >=2.11.")]
    assert get_findings(timm=None) == [("error", "timm is not installed on gpu.")]
    assert get_findings(ray="2.61.99") == [("error", f"ray is 2.61.99 on gpu, but {LOCAL_VERSIONS['ray']} locally.")]


def test_diagnose_nodes_reports_unreachable_storage_and_mlflow():
    assert get_findings("denied", "refused") == [
        ("error", "gpu cannot use the storage s3://b: denied"),
        ("error", "gpu cannot reach MLflow at http://m: refused"),
    ]
