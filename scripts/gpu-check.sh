#!/usr/bin/env bash
# Everything that needs a GPU, most valuable first: scripts/gpu-check.sh OUT [STAGE...]
# A stage that fails does not stop the others. TINY=1 rehearses all of them on a CPU.
set -uo pipefail
cd "$(dirname "$0")/.."

out=${1:?usage: scripts/gpu-check.sh OUT [STAGE...]}
shift
all_stages=(tests bench tune sanitize sweep)
stages=("${@:-${all_stages[@]}}")
python=${PYTHON:-python3}
limit=${STAGE_SECONDS:-470}
export PYTHONUNBUFFERED=1

for stage in "${stages[@]}"; do
  [[ " ${all_stages[*]} " == *" $stage "* ]] ||
    { echo "a stage must be one of ${all_stages[*]}, got $stage" >&2; exit 2; }
done
if [[ -z ${TINY:-} ]] && ! "$python" -c 'import torch; exit(not torch.cuda.is_available())'; then
  echo "$python finds no CUDA GPU; TINY=1 rehearses on a CPU" >&2
  exit 2
fi

tests() {
  "$python" -m pytest -q -n auto --maxprocesses 12 --dist loadgroup ${TINY:+-k same_bits} \
    --ignore tests/kernels/test_compiled.py tests/kernels tests/layers tests/ops tests/storage tests/integrations/test_experts_interface.py
}

bench() {
  "$python" -m capmoe bench --out "$out/bench.json" \
    ${TINY:+--shapes tiny --routers skewed --baselines grouped_mm --rounds 1}
}

tune() {
  CAPMOE_TILES=$out/tiles.json "$python" -m ${TINY:+tests.support.interpreted} capmoe bench --tune \
    --out "$out/tune.json" ${TINY:+--shapes tiny --rounds 1}
}

sanitize() {
  # Without the caching allocator each tensor is its own allocation, so that an overrun shows.
  export PYTORCH_NO_CUDA_MEMORY_CACHING=1
  for tool in memcheck racecheck; do
    local watcher=(compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name
      'regex=^(choose|group|sort|merge|bid|admit|up|project|combine|[a-z]+_grad)_kernel$')
    [[ -z ${TINY:-} ]] || watcher=(env)
    "${watcher[@]}" "$python" -m ${TINY:+tests.support.interpreted} tests.support.small_steps || return
  done
}

sweep() {
  "$python" -m train.sweep --out "$out/sweep" --seeds 1 \
    ${TINY:+--steps 2 --factors 1.0 --variants balanced}
}

mkdir -p "$out"
export out python
export -f "${all_stages[@]}"
status=0
for stage in "${stages[@]}"; do
  began=$SECONDS
  if timeout "$limit" bash -c "$stage" 2>&1 | tee "$out/$stage.log"; then
    echo "$stage passed in $((SECONDS - began)) s"
  else
    echo "$stage FAILED after $((SECONDS - began)) s: see $out/$stage.log"
    status=1
  fi
done
exit $status
