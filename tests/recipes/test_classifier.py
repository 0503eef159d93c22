import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchvision import models

from lightning_fax.recipes import (
    Classifier,
    ImageClassifier,
    ImageFolders,
    ImageNetwork,
    SmallConvNet,
)
from tests.recipes.files import class_folders
from tests.support import blobs, trainer


def test_two_ranks_score_each_sample_once():
    """The second rank's last batch is nothing but the sampler's padding."""
    data, network = blobs([4, 3, 2]), nn.Linear(6, 3)
    (x, y), run = data.tensors, trainer(strategy="ddp_fork", devices=2)
    (scores,) = run.test(Classifier(network), DataLoader(data, batch_size=2), verbose=False)
    logits = network(x).detach()
    assert scores["test_loss"] == pytest.approx(metrics.log_loss(y, logits.softmax(1)))
    assert scores["test_accuracy"] == pytest.approx(metrics.accuracy_score(y, logits.argmax(1)))
    assert scores["test_macro_f1"] == pytest.approx(
        metrics.f1_score(y, logits.argmax(1), average="macro")
    )


@pytest.mark.filterwarnings("ignore:.*(torch.jit|to_torchscript)")
@pytest.mark.parametrize("covariates", [(), (torch.eye(2),)])
@pytest.mark.slow
def test_a_script_gives_the_same_logits_and_leaves_the_model_alone(covariates):
    network = ImageNetwork("timm/lcnet_035", 3, covariate_size=2 * len(covariates))
    model, images = Classifier(network).eval(), torch.rand(2, 3, 16, 16)
    model.to_torchscript("model.pt")
    torch.testing.assert_close(
        torch.jit.load("model.pt")(images, *covariates), model(images, *covariates)
    )
    assert model.network is network


@pytest.mark.filterwarnings("ignore:The default weight init")
@pytest.mark.parametrize("pretrained", [True, False])
def test_a_checkpoint_remembers_whether_googlenet_rescales_its_input(pretrained, monkeypatch):
    def small(name, weights):
        network = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
        network.transform_input = weights is not None  # as torchvision's builder sets it
        return network

    monkeypatch.setattr(models, "get_model", small)
    class_folders("train", {"a": 3, "b": 3})
    run = trainer(max_epochs=1)
    run.fit(
        ImageClassifier("googlenet", pretrained=pretrained), ImageFolders("train", image_size=2)
    )
    run.save_checkpoint("model.ckpt")
    assert (
        ImageClassifier.load_from_checkpoint("model.ckpt").network.backbone.transform_input
        is pretrained
    )


@pytest.mark.parametrize(("name", "mean"), [("efficientnet_v2_l", 0.5), ("resnet18", 0.485)])
def test_images_are_normalised_as_the_weights_need(name, mean, monkeypatch):
    monkeypatch.setattr(models, "get_model", lambda *_, **__: nn.Sequential(nn.Linear(2, 2)))
    assert ImageNetwork(name, 2, pretrained=True).mean[0] == mean


def test_a_transformer_is_reloaded_at_the_size_of_its_weights(monkeypatch):
    def small(name, weights):
        return models.VisionTransformer(6 if weights else 4, 2, 1, 1, 4, 4)

    monkeypatch.setattr(models, "get_model", small)
    class_folders("train", {"a": 3, "b": 3})
    model, run = ImageClassifier("vit_h_14"), trainer(max_epochs=1)
    run.fit(model, ImageFolders("train", image_size=6))
    run.save_checkpoint("model.ckpt")
    images = torch.rand(2, 3, 6, 6)
    loaded = ImageClassifier.load_from_checkpoint("model.ckpt")
    assert torch.equal(loaded.eval()(images), model.eval()(images))


@pytest.mark.filterwarnings("ignore:.*(torch.jit|trace)")
@pytest.mark.parametrize("size", [(2, 5), (8, 8), (13, 28)])
def test_the_small_network_pools_as_adaptive_pooling_would(size):
    network, images = SmallConvNet(width=2).eval(), torch.rand(2, 3, *size)
    pooled = nn.AdaptiveAvgPool2d(2)(network.features(images))
    logits = network(images)
    torch.testing.assert_close(logits, network.fc(pooled.flatten(1)))
    # CUDA has no deterministic kernel for the gradient of that layer.
    assert "adaptive" not in str(torch.jit.trace(network, images).inlined_graph)


@pytest.mark.parametrize(("images", "batches"), [(9, [5]), (18, [8]), (20, [8, 2])])
def test_no_rank_trains_on_a_lone_image_or_on_none(images, batches):
    class_folders("train", {"a": 4, "b": images - 4})
    data = ImageFolders("train", image_size=2, batch_size=8, val_share=0, test_share=0)
    data.trainer = trainer(strategy="ddp", devices=2)
    data.setup("fit")
    loader = data.train_dataloader()
    share = DistributedSampler(loader.dataset, num_replicas=2, rank=1)
    assert [len(batch) for batch in BatchSampler(share, 8, loader.drop_last)] == batches
