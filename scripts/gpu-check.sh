#!/usr/bin/env bash
# Everything that needs a GPU, most valuable first: scripts/gpu-check.sh OUT [STAGE...]
# A stage that fails does not stop the others. TINY=1 rehearses all of them on a CPU.
#
# It resumes. Unless it is named, a stage that has passed on the same code and machine is skipped.
# One that failed or ran out of time goes on after its last finished part.
set -uo pipefail
cd "$(dirname "$0")/.."

out=${1:?usage: scripts/gpu-check.sh OUT [STAGE...]}
shift
all_stages=(check quick tests tune bench sanitize sweep)
named=$#
stages=("${@:-${all_stages[@]}}")
python=${PYTHON:-python3}
limit=${STAGE_SECONDS:-470}
export PYTHONUNBUFFERED=1

for stage in "${stages[@]}"; do
  [[ " ${all_stages[*]} " == *" $stage "* ]] ||
    { echo "a stage must be one of ${all_stages[*]}, got $stage" >&2; exit 2; }
done
machine=$("$python" -c '
import torch, triton
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{gpu}, torch {torch.__version__}, Triton {triton.__version__}")') || exit 2
if [[ -z ${TINY:-} && $machine == "no GPU"* ]]; then
  echo "$python finds no CUDA GPU; TINY=1 rehearses on a CPU" >&2
  exit 2
fi

check() {
  if [[ ${TINY:-} ]]; then
    "$python" -m tests.support.interpreted tests.support.small_check --shapes 5,8,8,2,1
  else
    "$python" -m capmoe check
  fi
}

# First figures, with no baseline that has to compile or to tune itself.
quick() {
  "$python" -m capmoe bench --out "$out/quick.json" --resume \
    --baselines bound grouped_mm loop padded --routers balanced --rounds 3 \
    --shapes qwen3 fine wide mixtral decode16 ${TINY:+--shapes tiny --rounds 1}
}

tests() {
  # The "large" group runs on one worker, and needs up to 30 GB. Each of the other seven is
  # allowed about 1.4 GB, for its CUDA context and its tensors, so that all fit in 40 GB.
  local pytest=("$python" -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
    ${TINY:+-k same_bits})
  local status=0
  part kernels "${pytest[@]}" tests/kernels || status=1
  part others "${pytest[@]}" tests/layers tests/ops tests/storage \
    tests/integrations/test_experts_interface.py || status=1
  return $status
}

tune() {
  CAPMOE_TILES=$out/tiles.json "$python" -m ${TINY:+tests.support.interpreted} capmoe bench --tune \
    --out "$out/tune.json" ${TINY:+--shapes tiny --rounds 1}
}

bench() {
  if [[ -f $out/tiles.json ]]; then
    export CAPMOE_TILES=$out/tiles.json
    echo "With the tuned tiles in $CAPMOE_TILES"
  else
    echo "Without this check's tuning: the tune stage has not written $out/tiles.json"
  fi
  "$python" -m capmoe bench --out "$out/bench.json" --resume \
    ${TINY:+--shapes tiny --routers skewed --baselines grouped_mm --rounds 1}
}

sanitize() {
  # Without the caching allocator each tensor is its own allocation, so that an overrun shows.
  export PYTORCH_NO_CUDA_MEMORY_CACHING=1
  # Only capmoe's kernels are watched. Their names come from the source, so that none is left out.
  local kernels tool
  kernels=$(grep -rhoE --include '*.py' '^def \w+_kernel\b' capmoe | cut -c 5- | paste -sd '|')
  for tool in memcheck racecheck; do
    local watcher=(compute-sanitizer --tool "$tool" --error-exitcode 1
      --kernel-name "regex=^($kernels)\$")
    [[ -z ${TINY:-} ]] || watcher=(env)
    part "$tool" "${watcher[@]}" \
      "$python" -m ${TINY:+tests.support.interpreted} tests.support.small_steps || return
  done
}

sweep() {
  # Training magnifies rounding, so a short run is compared closely, and the whole one loosely.
  # docs/sweep.md gives the reasons for both tolerances.
  local status=0
  part short compared_sweep "$out/sweep-short" 0.01 --factors 1.0 --steps 10 || status=1
  part whole compared_sweep "$out/sweep" 0.1 || status=1
  return $status
}

# compared_sweep FOLDER TOLERANCE [FLAG...]. The slower torch backend repeats only two of the runs.
compared_sweep() {
  local folder=$1 tolerance=$2
  shift 2
  local repeated=(--factors 1.0 --variants rerouted)
  [[ ${TINY:-} ]] || repeated+=(balanced)
  local flags=(--seeds 1 "$@" ${TINY:+--preset tiny --steps 2 "${repeated[@]}"})
  "$python" -m ${TINY:+tests.support.interpreted} train.sweep "${flags[@]}" \
    --backend triton --out "$folder" &&
    "$python" -m train.sweep "${flags[@]}" "${repeated[@]}" --backend torch --out "$folder-torch" &&
    "$python" -m train.compare "$folder" "$folder-torch" --tolerance "$tolerance"
}

# part NAME COMMAND... runs the command, unless it passed in an unfinished try at this stage.
part() {
  local name=$1
  shift
  if [[ -e $progress/$name ]]; then
    echo "$name has already passed"
  else
    "$@" && touch "$progress/$name"
  fi
}

# What a stage's result depends on. The files stand for the commit: their checksum also notices
# edits that are not committed, and needs no git.
inputs_of() {
  echo "$machine${TINY:+, rehearsal}"
  find capmoe scripts tests train pyproject.toml -type f -not -path '*/__pycache__/*' -print0 |
    LC_ALL=C sort -z | xargs -0 cksum | cksum
  [[ $1 != bench || ! -f $out/tiles.json ]] || cksum <"$out/tiles.json"
}

# Moves a stage's results into OUT/earlier, since it would otherwise resume from them.
set_aside() {
  local path earlier= folders=()
  [[ $1 != sweep ]] || folders=("$out"/sweep{,-short}{,-torch})
  for path in "$out/$1".{json,log} "${folders[@]}"; do
    [[ -e $path ]] || continue
    [[ $earlier ]] || earlier=$(mkdir -p "$out/earlier" && mktemp -d "$out/earlier/$1.XXXX") ||
      return
    mv "$path" "$earlier" || return
  done
  [[ -z $earlier ]] || echo "$1 starts again: its earlier results are in $earlier"
}

export out python progress
export -f "${all_stages[@]}" compared_sweep part
status=0
for stage in "${stages[@]}"; do
  progress=$out/progress/$stage
  inputs=$(inputs_of "$stage")
  [[ -f $progress/inputs && $(<"$progress/inputs") == "$inputs" ]] && same=1 || same=
  if [[ $same && -e $progress/passed ]] && ((!named)); then
    echo "$stage has already passed"
    continue
  fi
  if [[ -z $same || -e $progress/passed ]]; then
    set_aside "$stage" && rm -rf "$progress" && mkdir -p "$progress" || exit 2
    echo "$inputs" >"$progress/inputs"
  fi
  began=$SECONDS
  timeout "$limit" bash -c "$stage" 2>&1 | tee -a "$out/$stage.log"
  case $? in
    0) touch "$progress/passed" && echo "$stage passed in $((SECONDS - began)) s" && continue ;;
    124) echo "$stage FAILED to finish in $limit s: run it again to go on" ;;
    *) echo "$stage FAILED after $((SECONDS - began)) s: see $out/$stage.log" ;;
  esac
  status=1
done
exit $status
