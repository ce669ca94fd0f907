#!/usr/bin/env bash
# Everything that needs a GPU: the CUDA tests, the vgg16 training, then the benchmarks.
# Run it alone on the device: another process starves the attacks, which wait for it at each step.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no GPU')"

python -m pytest -k "cuda or replayed"
vgg=runs/cifar10-vgg16-omp-c
time python -m ompcli train --arch vgg16 --omp c --epochs 30 --batch-size 512 --out $vgg --resume
python benchmarks/audit.py cifar10-omp-c-adv cifar10-omp-b-adv --images 1000
python benchmarks/paths.py cifar10-omp-c-adv --images 10000
python benchmarks/run.py cifar10-omp-c-adv $vgg timm:resnet18.a1_in1k --longest 60 "$@"
