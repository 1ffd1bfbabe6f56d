# shellcheck shell=bash
# What the scripts beside this one share.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
builds=${LOWPREC_BUILD_DIR:-$root/build}

say() { printf '%s\n' "$*" >&2; }
die() { say "$(basename "$0"): $*" && exit 1; }

((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)) || die "this needs bash 4.4 or later"

# require PACKAGE[:COMMAND]...
# Installs the Debian packages that are missing. Elsewhere it names those whose command is missing,
# and CMake fetches the libraries.
require() {
  local entry missing=()
  for entry in "$@"; do
    if [[ $entry == *:* ]]; then
      command -v "${entry#*:}" >/dev/null || missing+=("${entry%:*}")
    elif [[ -f /etc/debian_version ]]; then
      [[ $(dpkg-query -Wf '${db:Status-Status}' "$entry" 2>/dev/null) == installed ]] || missing+=("$entry")
    fi
  done
  ((${#missing[@]} > 0)) || return 0
  [[ -f /etc/debian_version ]] || die "please install what Debian calls: ${missing[*]}"

  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "as root, please run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  say "Installing Debian packages: ${missing[*]}"
  "${apt[@]}" update >&2 || say "Could not refresh the package lists; trying those at hand."
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

require_build_tools() { require g++:c++ cmake:cmake ninja-build:ninja "$@"; }
example_packages=(zlib1g-dev libcli11-dev nlohmann-json3-dev libeigen3-dev)
mpi_packages=(libopenmpi-dev:mpicxx openmpi-bin:mpirun)
solve_packages=(libopenblas-dev libsuitesparse-dev)
test_packages=(doctest-dev libbenchmark-dev libmpfr-dev libdlpack-dev "${mpi_packages[@]}" "${solve_packages[@]}")
export example_packages test_packages

# require_python_tools PACKAGE...: installs them into the virtual environment $tools.
tools=$builds/python
require_python_tools() {
  ! grep -qsxF -- "$*" "$tools/installed" || return 0
  require python3-venv
  say "Installing into $tools: $*"
  python3 -m venv "$tools"
  "$tools/bin/pip" install -q "$@"
  echo "$*" >>"$tools/installed"
}

require_finetune_packages() {
  require_python_tools transformers==5.27.1 jinja2==3.1.6 psutil==7.2.2 xopen==2.1.0 ijson==3.6.0 pyarrow==27.0.0 \
    matplotlib==3.10.8 ml_dtypes==0.7.0
}

require_torch_packages() {
  require_python_tools torch==2.16.0 transformers==5.27.1 peft==0.22.0 timm==1.0.32 accelerate==1.16.0
}

require_python_build_tools() {
  require_build_tools python3-dev
  require_python_tools scikit-build-core==1.2.1 nanobind==3.1.0 nlohmann-json==3.12.0 numpy==2.4.6 ml_dtypes==0.7.0
}

# Installs the checkout's Python package into $tools. Its build folder stays, so that a later call
# compiles only what has changed.
install_python_package() {
  require_python_build_tools
  say "Building the Python package, which takes a few minutes the first time."
  CMAKE_BUILD_PARALLEL_LEVEL=$(getconf _NPROCESSORS_ONLN) "$tools/bin/pip" install -q --no-build-isolation --no-deps \
    "--config-settings=build-dir=$(cd "$builds" && pwd)/python-package" \
    --config-settings=cmake.define.LOWPREC_WERROR=ON "$root" >&2
}

# Sets $libtorch to the folder that LIBTORCH names, or else to that of PyTorch's own package.
require_libtorch() {
  libtorch=${LIBTORCH:-}
  if [[ -z $libtorch ]]; then
    require_python_tools torch==2.16.0
    libtorch=$(installed_packages)/torch
  fi
  [[ -f $libtorch/include/ATen/ATen.h ]] || die "$libtorch has no include/ATen/ATen.h"
}

installed_packages() { "$tools/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Lets Open MPI start as root, and more ranks than there are cores.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

has_nvcc() { command -v nvcc >/dev/null; }
has_gpu() { [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }
require_nvcc() { has_nvcc || die "this needs nvcc, from NVIDIA's CUDA toolkit, on the PATH"; }
# On Hopper, "native" would mean sm_90, which lacks the instructions of sm_90a.
architecture_flag() {
  local code=90a-real
  ! has_gpu || [[ $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -u) == 9.0 ]] || code=native
  echo "-DCMAKE_CUDA_ARCHITECTURES=$code"
}

# configure NAME [CMAKE FLAG]...: prepares the build folder of that name, silently unless it fails.
configure() {
  local log
  log=$(cmake -S "$root" -B "$builds/$1" -G Ninja "${@:2}" 2>&1) || die "$log"
  grep -E '^-- (No nvcc|No MPFR|No MPI|Could NOT find OpenMP )' <<<"$log" >&2 || true
}

# build NAME [TARGET]...: with a compiler for each core, because each may take a gigabyte.
build() {
  ninja -C "$builds/$1" -j "$(getconf _NPROCESSORS_ONLN)" "${@:2}" >&2
}

# build_for_use NAME TARGET...: shows only its progress, and only if there is anything to build.
build_for_use() {
  local line log='' start='' end='\n'
  [[ $(ninja -C "$builds/$1" -n "${@:2}") != *"no work to do"* ]] || return 0
  [[ ! -t 2 ]] || start='\r' end='\033[K'
  say "Building ${*:2}."
  while IFS= read -r line; do
    log+=$line$'\n'
    [[ $line != '[progress] '* ]] || printf "$start%s$end" "$(cut -d' ' -f2-5 <<<"$line")" >&2
  done < <(NINJA_STATUS='[progress] %f of %t files ' build "$@" 2>&1)
  [[ ! -t 2 ]] || printf '\r\033[K' >&2
  wait $! || die "$log"
}

# The widest registers that this machine has and LOWPREC_ISA allows, or nothing off x86 Linux.
own_instruction_set() {
  local flags
  flags=" $(grep -m 1 '^flags' /proc/cpuinfo 2>/dev/null) " || return 0
  has() { for flag in "$@"; do [[ $flags == *" $flag "* ]] || return 1; done; }
  if [[ ${LOWPREC_ISA:-} == portable ]] || ! has avx2 fma; then
    echo portable
  elif [[ ${LOWPREC_ISA:-} == avx2* ]] || ! has avx512f avx512bw avx512dq avx512vl; then
    echo avx2
  else
    echo avx512
  fi
}

# side_by_side COMMAND...: starts it as soon as a core is free. wait_for_all fails if any of them did.
started=()
side_by_side() {
  while (($(jobs -rp | wc -l) >= $(getconf _NPROCESSORS_ONLN))); do sleep 0.1; done
  "$@" &
  started+=($!)
}
wait_for_all() {
  local job status=0
  for job in "${started[@]}"; do wait "$job" || status=$?; done
  started=()
  return "$status"
}

# Installs conda-forge's GCC into $newest. It has std::format and std::bfloat16_t.
newest=$builds/newest-tools
require_newest_gcc() {
  command -v micromamba >/dev/null || ! say "The newest GCC is skipped, because it needs micromamba." || return 1
  [[ -d $newest ]] || micromamba create -q -y -p "$newest" -c conda-forge gxx mpfr eigen doctest nlohmann_json ||
    die "could not install the newest GCC"
}
