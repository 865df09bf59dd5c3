"""How much of the gap between frozen layers and backprop `sg.decouple` closes, with its default settings."""

from itertools import islice

import torch
import torch.nn.functional as F

import sg
from sg.data import Data, fashion_mnist
from sg.models import FCN

STEPS = {32: 3000, 512: 600}


def error_after_training(data: Data, method: str, batch_size: int, loss_factor: float = 1.0) -> float:
    torch.manual_seed(0)
    model = FCN(data.input_shape, 10, width=128)
    batches = data.train.training_batches(batch_size, seed=0)
    net = sg.decouple(model, sg.Every(), example=next(batches)[0], num_classes=10)
    optimizer = torch.optim.Adam((model[-1] if method == "frozen" else net).parameters(), fused=True)
    steps = STEPS[batch_size]
    rates = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps * 6 // 10, steps * 8 // 10])
    trained = net if method == "sg" else net.remove()
    for x, y in islice(batches, steps):
        optimizer.zero_grad()
        with net.conditioned_on(y):
            loss = F.cross_entropy(trained(x), y) * loss_factor
        loss.backward()
        optimizer.step()
        rates.step()
    assert data.test is not None
    x, y = next(data.test.evaluation_batches(len(data.test)))
    with torch.no_grad():
        return 100 * (trained.eval()(x).argmax(1) != y).float().mean().item()


def main() -> None:
    data = fashion_mnist()
    print("| Batch | Factor | Frozen | Backprop | Decoupled | Gap closed |\n|---:|---:|---:|---:|---:|---:|")
    for size in STEPS:
        frozen, backprop = (
            error_after_training(data, "frozen", size),
            error_after_training(data, "backprop", size),
        )
        for factor in (1, 1000):
            ours = error_after_training(data, "sg", size, factor)
            closed = (frozen - ours) / (frozen - backprop)
            print(
                f"| {size} | {factor} | {frozen:.2f} | {backprop:.2f} | {ours:.2f} | {closed:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
