import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader
from torchvision import models

from lightning_fax.recipes import Classifier, ImageClassifier, ImageFolders, ImageNetwork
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
