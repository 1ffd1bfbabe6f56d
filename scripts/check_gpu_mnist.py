"""Trains MNIST on a GPU under every preset: on the sample, or on the folder in MNIST_DATA."""

import json
import os
import subprocess
import sys
import tempfile


def main() -> None:
    folder = os.environ.get("MNIST_DATA")
    data = ["--data", folder, "--epochs", "5"] if folder else []
    max_loss, min_accuracy = (0.1, 0.98) if folder else (0.3, 0.93)
    with tempfile.NamedTemporaryFile("r") as results:
        subprocess.run([sys.argv[1], "--device", "gpu", *data, "--json", results.name], check=True)
        with open(results.name) as written:
            runs = json.load(written)["runs"]
    poor = [
        run["precision"]
        for run in runs
        if not (run["train_loss"] < max_loss and run["test_accuracy"] > min_accuracy)
    ]
    sys.exit(f"These did not learn: {' '.join(poor)}" if poor else None)


if __name__ == "__main__":
    main()
