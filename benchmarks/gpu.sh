#!/usr/bin/env bash
# Everything that needs a GPU, in stages of under ten minutes, the most valuable first.
#
#   benchmarks/gpu.sh              # every stage that is not done yet
#   benchmarks/gpu.sh omp-train    # these stages alone
#   TOY=1 benchmarks/gpu.sh        # a rehearsal on the CPU, at toy size
#
# A stage that runs out of time stops the script with status 75: run it again, and a training goes on
# from its last epoch. Logs, runs and results go to $WORK. Run it alone on the device.
set -euo pipefail
cd "$(dirname "$0")/.."
WORK=${WORK:-runs/gpu${TOY:+-toy}}
LIMIT=${LIMIT:-560}
STAGES=(tests attacks audit omp-train omp-figures wca-train wca-figures robust vgg16 wide curves onnx commands)
export OMPCLI_RESULTS=${OMPCLI_RESULTS:-$WORK/results}

if [ -n "${TOY:-}" ]; then
  device=cpu images=4 audited=4 tests="never_waits or pace" robust=authors-resnet20-omp-b-adv
  short=(--limit 8 --batch-size 4 --epochs 2) some=(--limit 2) only='^(pgd linf|train omp-c)' wide=wrn-10-1
else
  python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no GPU')"
  device=cuda images=10000 audited=1000 tests=cuda robust=cifar10-omp-c-adv
  short=() some=() only='' wide=wrn-28-10
fi

ompcli() { python -m ompcli "$@" --device $device; }
# In bfloat16, where the papers used float32: say so beside the figures.
as_published() { ompcli train --recipe paper --precision bfloat16 --resume "$@" "${short[@]}"; }
both_figures() { python benchmarks/runs.py "$1" --images $images --audited $audited --device $device; }
table() { python benchmarks/run.py "$@" --device $device; }

stage() {
  case $1 in
    tests) python -m pytest -q -k "$tests" ;;
    attacks)
      table cifar10-omp-c-adv --images $images --only '^(pgd|fgsm) l'
      python benchmarks/training_pgd.py --device $device ${TOY:+--images 4 --rounds 1} ;;
    audit) python benchmarks/audit.py --only $robust --images $audited --time-autoattack $audited --minimum-margin 0.05 --device $device ;;
    omp-train) as_published --arch vgg16 --omp c --adv pgd --out "$WORK/omp" ;;
    omp-figures) both_figures "$WORK/omp" ;;
    wca-train) as_published --arch resnet18 --wca aniso --out "$WORK/wca" ;;
    wca-figures) both_figures "$WORK/wca" ;;
    robust)
      [ -n "${TOY:-}" ] || short=(--epochs 100 --batch-size 512 --augment strong-flip)
      time ompcli train --arch preact-resnet18 --adv auto --adv-steps 2 --beta 6 --awp 0.005 \
        --resume --out "$WORK/robust" "${short[@]}"
      both_figures "$WORK/robust" ;;
    wide)
      [ -n "${TOY:-}" ] || short=(--epochs 4 --batch-size 512)
      ompcli train --arch $wide --adv nfgsm --resume --out "$WORK/wide" "${short[@]}"
      table "$WORK/wide" --images $audited --only '^pgd linf'
      python benchmarks/audit.py --model "$WORK/wide" --images $((TOY ? 1 : 200)) --device $device ;;
    vgg16)
      [ -n "${TOY:-}" ] || short=(--epochs 30 --batch-size 512)
      time ompcli train --arch vgg16 --omp c --resume --out "$WORK/vgg16" "${short[@]}" ;;
    curves)
      python benchmarks/curves.py cifar10-omp-c-adv --images $audited --device $device ${TOY:+--points 8}
      python benchmarks/paths.py cifar10-omp-c-adv --images $((TOY ? 1 : audited)) --device $device ;;
    onnx) ompcli export cifar10-omp-c-adv --out "$WORK/model.onnx" "${some[@]}" ;;
    commands) table cifar10-omp-c-adv --images $audited --longest 20 --only "$only" ;;
    *) echo "unknown stage $1: choose from ${STAGES[*]}" >&2; exit 2 ;;
  esac
}

if [ "${1:-}" = --stage ]; then
  TOY=${TOY:-}
  stage "$2"
  exit
fi
mkdir -p "$WORK"
[ $# -gt 0 ] || set -- "${STAGES[@]}"
for name in "$@"; do
  [ ! -e "$WORK/$name.done" ] || continue
  echo "== $name"
  status=0
  timeout "$LIMIT" benchmarks/gpu.sh --stage "$name" 2>&1 | tee -a "$WORK/$name.log" || status=$?
  if [ $status = 124 ]; then
    echo "$name ran out of time: run this again"
    exit 75
  fi
  [ $status = 0 ] || exit $status
  touch "$WORK/$name.done"
done
