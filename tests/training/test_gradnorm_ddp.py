"""Two real ranks, compared with one process that has the joined batch."""

import pytest
import torch

from helpers import run_ranks

pytestmark = pytest.mark.slow

FLAGS = {
    "default": {},
    "find_unused_parameters": {"find_unused_parameters": True},
    "static_graph": {"static_graph": True},
    "gradient_as_bucket_view": {"gradient_as_bucket_view": True},
    "all": {"find_unused_parameters": True, "static_graph": True, "gradient_as_bucket_view": True},
}
FAULTS = ["count", "detached", "elsewhere", "nan", "update", "elsewhere, held"]


@pytest.fixture(scope="module")
def outcomes():
    """One launch runs every case, since starting ranks is what takes time."""
    flag_sets, faults = FLAGS, FAULTS

    def run(rank, world_size):
        import warnings
        from contextlib import nullcontext
        from copy import deepcopy

        from torch.nn.functional import mse_loss
        from torch.nn.parallel import DistributedDataParallel
        from torch.utils.checkpoint import checkpoint

        from helpers import GradNorm
        from helpers.models.multitask import MultiTaskNet
        from helpers.scenarios.gradients import gradient_error, gradients

        warnings.simplefilter("ignore")

        def losses(model, x, y, rows, share=1.0):
            return [share * mse_loss(output, y[i, rows]) for i, output in enumerate(model(x[rows]))]

        def data():
            return torch.randn(16, 8), torch.randn(3, 16, 1) * torch.tensor([1.0, 2, 3]).view(3, 1, 1)

        def pair(**flags):
            torch.manual_seed(0)
            model = MultiTaskNet(3, depth=2, width=8)
            return deepcopy(model), model, DistributedDataParallel(model, **flags)

        mine, results = slice(8 * rank, 8 * rank + 8), {}
        for name, flags in flag_sets.items():
            for mode in "plain", "checkpointed", "no_sync":
                alone, model, wrapped = pair(**flags)
                if mode == "checkpointed":
                    block, layer = model.trunk[0], model.trunk[0][0]
                    block.forward = lambda v, layer=layer: checkpoint(layer, v, use_reentrant=False).relu()
                ours, theirs = GradNorm(model.shared, 3), GradNorm(alone.shared, 3, distributed=False)
                errors = []
                for step in range(4):
                    x, y = data()
                    model.zero_grad(set_to_none=step % 2 == 0)
                    alone.zero_grad()
                    theirs.backward(losses(alone, x, y, slice(None)))
                    # PyTorch itself cannot begin a static graph under no_sync.
                    if mode == "no_sync" and (step or not flags.get("static_graph")):
                        for half in 0, 1:
                            rows = slice(8 * rank + 4 * half, 8 * rank + 4 * half + 4)
                            with nullcontext() if half else wrapped.no_sync():
                                ours.backward(losses(wrapped, x, y, rows, 0.5), update=bool(half))
                    else:
                        ours.backward(losses(wrapped, x, y, mine))
                    errors.append(gradient_error(gradients(model), gradients(alone)))
                    errors.append(float((ours.norms / theirs.norms - 1).abs().max()))
                    errors.append(float((ours.weights - theirs.weights).abs().max()))
                    for each in model, alone:
                        torch.optim.SGD(each.parameters(), lr=0.01).step()
                results[name, mode] = errors, ours.state_dict()

        for fault in faults:
            alone, model, wrapped = pair()
            balancer, (x, y) = GradNorm(model.shared, 3), data()
            before, found = balancer.state_dict(), losses(wrapped, x, y, mine)
            if rank == 1 and fault != "update":
                found[2:] = {"count": [], "detached": [found[2].detach()], "nan": [found[2] * torch.nan]}.get(
                    fault, [model.heads[2].weight.norm()]
                )
            message = ""
            try:
                balancer.backward(found, update="held" not in fault and (fault != "update" or rank == 0))
            except (ValueError, RuntimeError) as error:
                message = str(error)
            untouched = balancer.state_dict() == before and all(p.grad is None for p in model.parameters())
            balancer.backward(losses(wrapped, x, y, mine))
            sum(losses(alone, x, y, slice(None))).backward()
            results[fault] = message, untouched, gradient_error(gradients(model), gradients(alone))

        _, model, wrapped = pair()
        balancer, scaler, (x, y) = GradNorm(model.shared, 3), torch.amp.GradScaler("cpu", 16.0), data()
        optimizer, results["overflow"] = torch.optim.SGD(model.parameters(), lr=0.01), []
        for size in 1e6 if rank else 1, 1:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                found = losses(wrapped, x, y * size, mine)
            balancer.backward(found, scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            results["overflow"].append((balancer.updates, scaler.get_scale()))
        return results

    return run_ranks(run, world_size=2, timeout=60, backend="gloo")


@pytest.mark.parametrize("mode", ["plain", "checkpointed", "no_sync"])
@pytest.mark.parametrize("flags", FLAGS)
def test_gradients_norms_and_weights_equal_one_processs(outcomes, flags, mode):
    (errors_0, state_0), (errors_1, state_1) = (rank[flags, mode] for rank in outcomes)
    assert all(error < 1e-5 for error in errors_0 + errors_1) and state_0 == state_1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_stops_both_and_the_next_step_works(outcomes, fault):
    cause = {"count": "number of losses", "nan": "initial loss", "update": "update=False"}.get(
        fault, "not reach"
    )
    assert cause in outcomes[1][fault][0]
    assert (cause if fault in ("nan", "update") else "error on rank 1") in outcomes[0][fault][0]
    assert all(rank[fault][1] and rank[fault][2] < 1e-5 for rank in outcomes)


def test_an_overflow_on_one_rank_is_skipped_by_both(outcomes):
    assert outcomes[0]["overflow"] == outcomes[1]["overflow"] == [(0, 8.0), (1, 8.0)]
