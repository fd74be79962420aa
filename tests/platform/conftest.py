import pytest


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    from detlab_pipelines.synthetic import write_shapes

    return write_shapes(tmp_path_factory.mktemp("shapes"), train=64, val=11)


@pytest.fixture(scope="session")
def shards(shapes, tmp_path_factory):
    from tests.platform.runs import prepare_shards

    return prepare_shards(shapes, tmp_path_factory.mktemp("shards"))


@pytest.fixture(scope="session")
def trained(shards):
    from tests.platform.runs import train_locally

    return train_locally(shards, "trained", track=True, epochs=12, validate_every=4)


@pytest.fixture(scope="session")
def backbone_file(tmp_path_factory):
    """Weights from a file count as pretrained, so BatchNorm is frozen."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), file := tmp_path_factory.mktemp("w") / "net.safetensors")
    return str(file)
