"""Whatever a pass keeps, it counts the same rows, and it hands the model back even if it fails."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax._data.fields import Layout
from lightning_fax._data.source import Source
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import find_head
from lightning_fax._model.passes import Pass
from lightning_fax._model.runner import Runner
from lightning_fax._model.trace import Trace, record_arguments, upstream
from tests.support import Data, Net, condition, confusion_of

X, Y = Data().val_set.tensors
SITES = 2 - torch.arange(len(Y)) % 3
LOADER = DataLoader(TensorDataset(X, Y, SITES), 32)


def runner_of(model, **options):
    source = Source(None, Layout().with_options(drop_keys=2, **options))
    return Runner(model, source, layer=find_head(model, "head"))


def test_counts_predictions_and_rows_agree():
    runner = runner_of(Net(), group_key=2)
    counts = runner.collect(LOADER, keep="counts").counts()
    decided = runner.collect(LOADER, keep="predictions")
    rows = runner.collect(LOADER).outputs()
    assert counts.groups.names == rows.targets.groups.names == ("0", "1", "2")
    assert torch.equal(counts.confusion.sum(0), confusion_of(Net(), Data().val_set))
    assert torch.equal(decided.targets().count(decided.predicted()), counts.confusion)
    assert torch.equal(rows.targets.count(rows.logits.argmax(1)), counts.confusion)
    in_cell = (SITES == 1) & (Y == 2)
    torch.testing.assert_close(counts.prototypes[5].float(), rows.features[in_cell].mean(0))


@pytest.mark.parametrize(
    ("options", "kept"), [({}, "counts"), ({"keep_together": 2}, "predictions")]
)
def test_rows_are_kept_only_where_the_scores_need_them(options, kept):
    collector = runner_of(Net(), **options).collect(LOADER, keep="scores")
    assert collector.keep == kept
    assert (collector.predicted() is None) == (kept == "counts")


@pytest.mark.parametrize("real_rows", [40, math.inf])
def test_a_samplers_duplicates_do_not_count(real_rows):
    plan = Pass(LOADER, "val", LOADER, real_rows=real_rows)
    collector = runner_of(Net()).collect(plan, keep="counts")
    assert collector.counts().confusion.sum() == collector.size == min(real_rows, len(Y))
    assert collector.ignored == 0


def test_a_step_may_pop_the_groups_from_its_batch():
    class Popping(Net):
        def validation_step(self, batch, batch_idx):
            batch.pop()
            return self(batch[0])

    runner = Runner(Popping(), Source(None, Layout().with_options(group_key=2)))
    assert torch.equal(runner.collect(LOADER).targets().groups.codes, SITES)


def test_an_error_in_a_callback_hands_the_model_back_at_once():
    def fail(batch):
        raise KeyError

    model = Net()
    before = condition(model)
    with pytest.raises(KeyError) as caught:
        runner_of(model).collect(LOADER, each=fail)
    assert caught.traceback  # it still holds the frames of the pass
    assert condition(model) == before


def test_a_trace_keeps_the_graph_and_only_the_values_from_the_head_on():
    model = Net()
    with Changes() as changes:
        trace = Trace(model, changes, head=model.head)
        loss = F.cross_entropy(model(X), Y)
    (body,), (head,) = trace.calls_of(model.body), trace.calls_of(model.head)
    assert body.values is None
    assert head.input_node is body.node
    assert head.node in upstream([loss.grad_fn])
    assert [seen.values is head.values for seen in trace.losses] == [True]


def test_arguments_are_recorded_before_a_direct_call_changes_them():
    model = torch.nn.ReLU(inplace=True)
    with Changes() as changes:
        calls = record_arguments([model], changes)
        model.forward(X.clone())
    model.forward(X.clone())
    (call,) = calls
    assert torch.equal(call.args[0], X)
    assert torch.equal(call.logits, X.relu())
