#!/bin/bash
# run.sh FOLDER PEER...: runs FOLDER/PEER under each of that MPI's settings, and prints the table.
# COLLECTIVES and SIZES (in bytes) in the environment narrow it. Raw rows stay in FOLDER/rows.txt.
set -euo pipefail

folder=$1
shift
if [ $# -eq 0 ]; then
    echo "compare: no MPI was found; install libopenmpi-dev and libmpich-dev" >&2
    exit 1
fi
collectives=${COLLECTIVES:-all-reduce reduce-scatter all-gather}
sizes=${SIZES:-8 1024 14336 32768 131072 1048576 8388608 67108864}

# Otherwise an MPI pays for page faults in its temporary buffers on every large call.
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000

openmpi="mpirun.openmpi --allow-run-as-root --mca pml ob1 --mca btl self,vader
         --mca oob_tcp_if_include lo"
mpich="mpirun.mpich -iface lo -genv UCX_TLS self,sm"
eager="--mca btl_vader_single_copy_mechanism none --mca btl_vader_eager_limit 32768"
ring="--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 4
      --mca coll_tuned_reduce_scatter_block_algorithm 3"
crowded="-n 8 --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"

# measure PEER SETTING LAUNCHER COLLECTIVES SIZES
measure() {
    echo "compare: $1, $2" >&2
    for collective in $4; do
        [[ $collectives == *$collective* ]] || continue
        # shellcheck disable=SC2086 # the launcher and the sizes are lists of words
        $3 "$folder/$1" "$collective" $5 </dev/null | sed "s/^/$1 $2 /"
    done
}

measure_openmpi() {
    local pair="$openmpi -n 2 --bind-to core"
    measure openmpi default "$pair" "$collectives" "$sizes"
    measure openmpi eager "$pair $eager" "$collectives" "$sizes"
    measure openmpi ring "$pair $ring" "all-reduce reduce-scatter" "$sizes"
    measure openmpi eager+ring "$pair $eager $ring" "all-reduce reduce-scatter" "$sizes"
    measure openmpi yield "$openmpi $crowded" all-reduce 14336
    measure openmpi eager+yield "$openmpi $crowded $eager" all-reduce 14336
}

measure_mpich() {
    local pair="$mpich -n 2 -bind-to core"
    measure mpich default "$pair" "$collectives" "$sizes"
    measure mpich release-gather \
        "$pair -genv MPIR_CVAR_ALLREDUCE_POSIX_INTRA_ALGORITHM release_gather" all-reduce "$sizes"
    measure mpich default "$mpich -n 8" all-reduce 14336
}

for peer in "$@"; do
    "measure_$peer"
done >"$folder/rows.txt"

echo "Measured on $(sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo), 2 cores, fp32."
awk -f "$(dirname "$0")/table.awk" "$folder/rows.txt"
