"""Writes a plot of the losses and the settings beside the model. Equal runs give equal files."""

import math
from pathlib import Path
from typing import Any

from lowprec_finetune.model_folder import PLOT, RECORD, write_json


def plot(path: Path, run: dict[str, Any]) -> None:
    import matplotlib  # which the first step should not wait for
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def points(events: list[dict[str, Any]]) -> tuple[list[int], list[float]]:
        losses = [math.nan if each["loss"] is None else each["loss"] for each in events]
        return [each["step"] for each in events], losses

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*points(run["history"]), linewidth=0.8, alpha=0.6, label="training")
    axes.plot(*points(run["validations"]), marker="o", label="validation")
    axes.plot(
        run["kept_step"], run["validation_loss"], "k*", markersize=12, label="the saved model"
    )
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    with matplotlib.rc_context({"svg.hashsalt": "lowprec", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def write_record(folder: Path, run: dict[str, Any], settings: dict[str, Any]) -> None:
    """It has none of the data's text, because the folder may be published."""
    losses = {key: run[key] for key in ("kept_step", "validation_loss", "validations")}
    steps = [{key: each[key] for key in ("step", "loss", "lr")} for each in run["history"]]
    write_json(folder / RECORD, {"settings": settings} | losses | {"history": steps})
    plot(folder / PLOT, run)
