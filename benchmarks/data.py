"""An epoch of batches beside torchvision's: `python -m benchmarks.data`.

torchvision needs a torch of its own, so CLINIC_TORCHVISION_PYTHON may name the Python of another environment.
Both loaders then run there.
"""

import os
import subprocess
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import torch

from .timing import machine, median_seconds

ROOT = Path(__file__).parents[1]
IMAGES, BATCH_SIZE = 50_000, 128


def compare() -> None:
    from torchvision import datasets, transforms

    # By its path, since that environment need not have the libraries that download and decode.
    spec = spec_from_file_location("dataset", ROOT / "autograd_clinic" / "data" / "dataset.py")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(dataset := module_from_spec(spec))
    ours = dataset.Split(
        torch.randint(256, (IMAGES, 3, 32, 32), dtype=torch.uint8), torch.randint(10, (IMAGES,))
    )

    theirs = datasets.CIFAR10.__new__(datasets.CIFAR10)  # the constructor only reads these from files
    theirs.data, theirs.targets = ours.images.permute(0, 2, 3, 1).contiguous().numpy(), ours.labels.tolist()
    theirs.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)])
    theirs.target_transform = None
    torch.testing.assert_close(theirs[0][0], next(ours.batches(1, shuffle=False))[0][0])
    loader = torch.utils.data.DataLoader(theirs, BATCH_SIZE, shuffle=True)

    epochs = {
        "ours": lambda: sum(1 for _ in ours.batches(BATCH_SIZE)),
        "theirs": lambda: sum(1 for _ in loader),
    }
    seconds = median_seconds(epochs, repeats=3, warm_ups=0)
    print(machine())
    ratio = seconds["theirs"] / seconds["ours"]
    print(f"{seconds['ours']:.2f} s an epoch, {ratio:.0f} times as fast as torchvision (target 40)")


def main() -> None:
    torch.set_num_threads(1)
    if find_spec("torchvision"):
        compare()
    elif python := os.environ.get("CLINIC_TORCHVISION_PYTHON"):
        settings = os.environ | {"CLINIC_TORCHVISION_PYTHON": ""}
        subprocess.run([python, "-m", "benchmarks.data"], cwd=ROOT, env=settings, check=True)
    else:
        print("Not measured: set CLINIC_TORCHVISION_PYTHON to a Python that has torchvision.")


if __name__ == "__main__":
    main()
