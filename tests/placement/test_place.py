"""`capmoe.place`, and what pools mean for counts and the frontier."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import capmoe
from capmoe.placement import best_order
from tests.support.compare import assert_near, assert_same_bits


class Skewed(nn.Module):
    """Two layers whose first experts are asked far more than their last."""

    def __init__(self, experts=16, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            capmoe.MoE(8, 8, experts, 2, None, dtype=torch.float64, **options) for _ in range(2)
        )
        for layer in self.layers:
            layer.gate.weight.data[:, 0] = torch.linspace(0.3, -0.3, experts)

    def forward(self, x):
        for layer in self.layers:
            x = x + 0.1 * layer(x)
        return x.square().mean()


def batches(count=6, seed=1):
    noise = torch.randn(count, 2, 256, 8, generator=torch.Generator().manual_seed(seed)).double()
    return list(noise.index_fill(3, torch.tensor(0), 1.5))


def layouts_of(model):
    return [layer.layout for layer in model.layers]


def squares(loads, order, pools):
    return loads[:, order].view(len(loads), pools, -1).sum(2).square().sum()


def test_no_swap_improves_the_order_and_experts_that_are_busy_together_are_put_apart():
    loads = torch.randint(0, 50, (20, 12), generator=torch.Generator().manual_seed(0)).double()
    order = best_order(loads.T @ loads, 3)
    assert sorted(order.tolist()) == list(range(12))
    for pair in map(list, itertools.combinations(range(12), 2)):
        swapped = order.clone()
        swapped[pair] = order[pair[::-1]]
        assert squares(loads, swapped, 3) >= squares(loads, order, 3)
    topics = torch.tensor([[9.0, 9, 1, 1], [1, 1, 9, 9]]).double()  # all are equally busy in sum
    assert (best_order(topics.T @ topics, 2)[:2] < 2).sum() == 1


def test_256_experts():
    loads = (torch.rand(64, 256, generator=torch.Generator().manual_seed(0)) * 99).round().double()
    loads *= torch.linspace(1, 9, 256).round()
    by_pool = loads.sum(0)[best_order(loads.T @ loads, 8)].view(8, -1).sum(1)
    assert by_pool.max() < 1.01 * by_pool.mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": True, "choice_bias": True, "shared_hidden": 16, "shared_gate": True},
        {"num_groups": 2, "top_groups": 1, "score": "sigmoid"},
        {"num_groups": 8, "top_groups": 3},
    ],
    ids=str,
)
def test_it_evens_the_pools_keeps_the_function_and_can_be_undone(options):
    model, (x,) = Skewed(**options), batches(1, seed=2)
    if options.get("choice_bias"):
        model.layers[0].gate.e_score_correction_bias.uniform_(0, 0.02)
    original = copy.deepcopy(model)
    placement = capmoe.place(model, iter(batches()), 4)
    assert_same_bits([model(x)], [original(x)])
    assert_same_bits(model.state_dict().values(), original.state_dict().values())
    original.load_state_dict(capmoe.renumbered_state_dict(model))
    assert_near([original(x)], [model(x)], 1e-12)
    exported, placed = (
        capmoe.frontier(m, [x], factors=[1.0], pools=4).points[0] for m in (original, model)
    )
    assert (exported.drop_rate, exported.busiest_pool) == (placed.drop_rate, placed.busiest_pool)
    assert placement.after.busiest_pool < placement.before.busiest_pool
    if "num_groups" not in options:
        assert placement.after.busiest_pool < 1.15 and placement.before.busiest_pool > 1.5
        assert placement.after.drop_rate < placement.before.drop_rate / 4
    assert f"{placement.after.drop_rate:.2%}" in str(placement) and "layers.1" in str(placement)
    assert model.layers[0].pools is None and model.training
    assert "renumbered_state_dict" in str(placement)
    layouts = layouts_of(model)
    capmoe.place(model, batches(), 16).undo()
    assert layouts_of(model) == layouts
    placement.undo()
    assert layouts_of(model) == [None, None]


def test_it_measures_on_what_it_did_not_place_on_and_keeps_few_batches():
    alive, most = weakref.WeakSet(), 0

    def stream():
        nonlocal most
        for number in range(60):
            alive.add(batch := batches(1, number)[0][:, :16].clone())
            if number % 20 == 19:
                gc.collect()
                most = max(most, len(alive))
            yield batch

    assert capmoe.place(Skewed(), stream(), 4).after.batches == 8
    assert most <= 10
    first, second, other = batches(3)
    models = Skewed(), Skewed()
    for model, held_out in zip(models, (second, -other), strict=True):
        capmoe.place(model, [first, held_out], 4)
    assert layouts_of(models[0]) == layouts_of(models[1]) != [None, None]


def test_placing_in_dropless_training_changes_no_step_and_no_average():
    def losses(placed):
        model, history = Skewed(choice_bias=True), []
        optimizer, average = torch.optim.AdamW(model.parameters(), 0.01), AveragedModel(model)
        for step, x in enumerate(batches(6)):
            history.append(loss := model(x))
            (loss + capmoe.aux_loss(model)).backward()
            if placed and step == 3:  # with gradients and the bias's counts waiting
                capmoe.place(model, batches(), 4)
            optimizer.step()
            optimizer.zero_grad()
            capmoe.update_choice_bias(model, 0.01)
            average.update_parameters(model)
        return [*history, average(x)]

    assert_same_bits(losses(True), losses(False))


def test_code_that_renumbered_its_own_state_fails():
    with pytest.raises(TypeError, match="optimizer"):
        capmoe.place(Skewed(), batches(), 4, optimizer=None)
    assert not hasattr(capmoe.place(Skewed(), batches(2), 4), "orders")


@torch.no_grad()
def test_choices_from_before_placing_replay_the_same_experts():
    model, (x,) = Skewed().eval(), batches(1)
    with capmoe.collect(model) as rollout:
        expected = model(x)
    capmoe.place(model, batches(), 4)
    with capmoe.replay(model, rollout.choices):
        assert_near([model(x)], [expected], 1e-12)


def test_it_says_why_it_did_not_place_a_layer():
    model = Skewed(num_groups=4, top_groups=2)
    model.unreached = capmoe.MoE(8, 8, 16)
    printed = str(capmoe.place(model, batches(), 4))
    assert "no batch reached them in eval mode: unreached" in printed
    assert "router's 4 groups, which stay whole: layers.0, layers.1" in printed
    assert model.unreached.layout is None


class Favouring(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (torch.arange(self.out_features) == 0)


def test_a_users_router_is_exported_if_its_rows_are_all_that_it_knows():
    model, (x,) = Skewed(), batches(1)
    model.layers[1].gate = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 16)).double()
    fresh = copy.deepcopy(model)
    capmoe.place(model, batches(), 4)
    fresh.load_state_dict(capmoe.renumbered_state_dict(model))
    assert not torch.equal(fresh.layers[1].gate[1].bias, model.layers[1].gate[1].bias)
    assert_near([fresh(x)], [model(x)], 1e-12)


def test_layers_that_share_experts_and_a_layout_are_exported():
    model, (x,) = Skewed(), batches(1)
    tied(model)
    fresh = copy.deepcopy(model)
    for layer in model.layers:
        layer.layout = [*range(1, 16), 0]
    fresh.load_state_dict(capmoe.renumbered_state_dict(model))
    assert_near([fresh(x)], [model(x)], 1e-12)


def broken_router(model):
    model.layers[1].gate = Favouring(8, 16).double()


def tied(model):
    model.layers[1].experts = model.layers[0].experts


def split_groups(model):
    model.layers[0].num_groups, model.layers[0].top_groups = 2, 1


def unsaved_buffer(model):
    model.layers[0].gate.register_buffer("scale", torch.rand(16), persistent=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (broken_router, r"cannot renumber layers\.1: .* changes what that computes"),
        (tied, r"shares weights with layers\.0"),
        (split_groups, "splits one of the router's groups"),
        (unsaved_buffer, "not persistent"),
        (lambda model: model.to("meta"), "on the meta device"),
    ],
)
def test_an_export_that_would_be_wrong_is_refused(change, message):
    capmoe.place(model := Skewed(), batches(), 4)
    change(model)
    with pytest.raises(ValueError, match=message):
        capmoe.renumbered_state_dict(model)


@pytest.mark.parametrize(
    ("count", "pools", "message"), [(2, 3, "pools must divide"), (1, 4, "at least two batches")]
)
def test_bad_arguments_are_refused(count, pools, message):
    with pytest.raises(ValueError, match=message):
        capmoe.place(Skewed(), batches(count), pools)


def test_an_interruption_leaves_the_layouts_as_they_were():
    model, count = Skewed(), itertools.count()

    def forward(model, x):
        if next(count) == 3:  # placed on two, measured on one, and then measured again
            raise KeyboardInterrupt
        return model(x)

    with pytest.raises(KeyboardInterrupt):
        capmoe.place(model, batches(3), 4, forward=forward)
    assert layouts_of(model) == [None, None]


@pytest.mark.parametrize("pools", [None, 4])
def test_the_busiest_pool_is_the_least_factor_that_drops_nothing(pools):
    model, (x,) = Skewed(pools=pools), batches(1)
    model(x)
    least = capmoe.stats(model).busiest_pool.item()
    assert least == capmoe.metrics(model)["moe/busiest_pool"]
    assert least == max(layer.stats.busiest_pool for layer in model.layers)
    for factor in (least, least - 1 / 64):
        for layer in model.layers:
            layer.capacity_factor = factor
        model(x)
        assert (capmoe.stats(model).dropped > 0) == (factor < least)
        assert capmoe.stats(model).rerouted == 0


def test_the_frontier_answers_for_devices(tmp_path):
    model, held_out = Skewed(), batches(2, seed=2)
    alone = capmoe.frontier(model, held_out, factors=[1.0])
    assert alone.best is None and "--pools P --replicas 2" in alone.verdict
    assert alone.points[0].slowest_device is None
    capmoe.place(model, batches(), 4)
    found = capmoe.frontier(model, held_out, pools=4, max_drop_rate=0.005)
    assert model.layers[0].pools is None and "gains little" in found.verdict
    best, dropless = found.best, found.points[-1]
    assert best.cost < 1.15 and best.slowest_device <= dropless.slowest_device < 1.15
    below = capmoe.frontier(model, held_out, factors=[best.capacity_factor - 1 / 64], pools=4)
    assert below.points[0].drop_rate > 0.005
    row = 8 * 8  # d_model fp64 numbers
    assert (
        best.buffer_bytes == 16 * best.capacity * row and dropless.buffer_bytes == 4 * 512 * 2 * row
    )
    assert best.sent_bytes == 3 * 4 * best.capacity * row
    found.write(tmp_path)
    assert "slowest_device,sent_bytes,buffer_bytes" in (tmp_path / "frontier.csv").read_text()
    best.apply(fresh := Skewed())
    assert fresh.layers[0].pools == 4 and layouts_of(fresh) == layouts_of(model)


def test_a_calibration_is_undone_after_placing():
    model, x = Skewed(), batches()[0]
    capmoe.calibrate(model, batches(), strength=0.5)
    expected, second = model(x), capmoe.calibrate(model, batches())
    capmoe.place(model, batches(), 4)
    second.undo()
    assert_near([model(x)], [expected], 1e-12)


def test_a_slight_preference_that_cannot_move_is_noticed_in_16_bits():
    class Partial(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.linspace(0, 0.01, 16).to(x)

    model = Skewed()
    model.layers[1].gate = Partial(8, 16)
    model.layers[1].layout = range(15, -1, -1)
    with pytest.raises(ValueError, match="changes what that computes"):
        capmoe.renumbered_state_dict(model.bfloat16())
