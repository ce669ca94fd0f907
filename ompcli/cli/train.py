from typing import Annotated

import typer

from ompcli.cli import flags
from ompcli.cli.flags import option
from ompcli.cli.output import run

_OMP = "The OMP block"
_WCA = "WCA"
_RECIPE = "Changing the recipe"


def train(
    context: typer.Context,
    arch: Annotated[
        str | None,
        option(
            "resnet20 (default), resnet18 or 32, vgg11, 13, 16 or 19, a pretrained timm:NAME "
            "or torchvision:NAME, or one that a package registers.",
            metavar="NAME",
        ),
    ] = None,
    omp: Annotated[
        str | None, option("An OMP block at the first, middle or last layer.", metavar="a|b|c")
    ] = None,
    wca: Annotated[
        str | None, option("Learned noise, aligned with the classifier.", metavar="aniso|iso")
    ] = None,
    adv: Annotated[
        str | None,
        option("Train adversarially: nfgsm (one step), pgd, trades or iaat.", metavar="NAME"),
    ] = None,
    baseline: Annotated[
        str | None, option("A rival defence: pni, adv-bnn, l2p or se-snn.", metavar="NAME")
    ] = None,
    data: flags.TrainData = None,
    recipe: Annotated[
        str | None, option("fast (default), or paper: as the authors ran it.", metavar="NAME")
    ] = None,
    epochs: Annotated[int | None, option("Default: the recipe's.", metavar="N")] = None,
    out: Annotated[
        str | None, option("The run's folder. Default: a new one in runs/.", metavar="DIR")
    ] = None,
    resume: Annotated[bool, option("Go on from the last finished epoch.", "--resume")] = False,
    json: flags.Json = False,
    paths: Annotated[int | None, option("Default: 10.", metavar="N", panel=_OMP)] = None,
    lambda_: Annotated[
        float | None,
        option(
            "The orthogonality penalty's weight. Default: 0.1.", "--lambda", metavar="X", panel=_OMP
        ),
    ] = None,
    omp_at: Annotated[
        str | None, option("Any layer, such as conv5 or block3_1.", metavar="LAYER", panel=_OMP)
    ] = None,
    all_paths: Annotated[
        bool, option("Run each image through every path: slower.", "--all-paths", panel=_OMP)
    ] = False,
    omp_fixed: Annotated[
        bool, option("The paths keep their random weights.", "--omp-fixed", panel=_OMP)
    ] = False,
    wca_loss: Annotated[
        str | None,
        option(
            "slides (default), or code: as the authors' code has it.", metavar="NAME", panel=_WCA
        ),
    ] = None,
    wca_features: Annotated[
        int | None,
        option(
            "The bottleneck's width. Default: 32, or 256 past 10 classes.", metavar="N", panel=_WCA
        ),
    ] = None,
    init: Annotated[
        str | None, option("Start from this trained model.", metavar="MODEL", panel=_RECIPE)
    ] = None,
    eps: Annotated[
        str | None,
        option(
            "The radius of --adv. Default: 8/255, or the paper's 0.013.",
            "--eps",
            metavar="EPS",
            panel=_RECIPE,
        ),
    ] = None,
    finish: Annotated[
        str | None,
        option("pgd or trades, for the last quarter of the epochs.", metavar="NAME", panel=_RECIPE),
    ] = None,
    adv_steps: Annotated[
        int | None, option("Default: 7 for pgd, else 10.", metavar="N", panel=_RECIPE)
    ] = None,
    optimiser: Annotated[
        str | None, option("muon, sgd, adam or lamb.", metavar="NAME", panel=_RECIPE)
    ] = None,
    activation: Annotated[
        str | None, option("silu or relu.", metavar="NAME", panel=_RECIPE)
    ] = None,
    lr: Annotated[
        float | None, option("The peak learning rate.", metavar="X", panel=_RECIPE)
    ] = None,
    augment: Annotated[
        str | None, option("crop-flip, crop or none.", metavar="NAME", panel=_RECIPE)
    ] = None,
    image_size: Annotated[
        int | None, option("Resize the images to this side.", metavar="N", panel=flags.DATA)
    ] = None,
    limit: flags.Limit = None,
    pixel_max: flags.PixelMax = None,
    batch_size: flags.BatchSize = None,
    device: flags.Device = None,
    seed: flags.Seed = None,
) -> None:
    """Train a classifier, then measure it on clean and attacked images."""
    run("train", context.params)
