#!/bin/bash
# run.sh FOLDER PEER...: runs FOLDER/PEER once under each of that MPI's settings, prints the tables,
# and writes FOLDER/results.json. Every job's own rows stay in FOLDER/rows.jsonl.
# COLLECTIVES, SIZES, PARTS and SETTINGS in the environment narrow it.
set -euo pipefail

folder=$1
shift
if [ $# -eq 0 ]; then
    echo "compare: no MPI was found; install libopenmpi-dev and libmpich-dev" >&2
    exit 1
fi
peers=("$@")
collectives=${COLLECTIVES:-all-reduce all-gather reduce-scatter broadcast all-to-all}
sizes=${SIZES:-8 128 1K 4K 14K 32K 128K 1M 8M 64M}
parts=${PARTS:-pairs crowded types scaling}
settings=${SETTINGS:-}

# Otherwise an MPI pays for page faults in its temporary buffers on every large call.
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000

openmpi="mpirun.openmpi --allow-run-as-root --mca pml ob1 --mca btl self,vader
         --mca oob_tcp_if_include lo"
mpich="mpirun.mpich -iface lo -genv UCX_TLS self,sm"
declare -A pair=([openmpi]="$openmpi -n 2 --bind-to core" [mpich]="$mpich -n 2 -bind-to core")
eager="--mca btl_vader_single_copy_mechanism none --mca btl_vader_eager_limit 32768"
ring="--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 4
      --mca coll_tuned_reduce_scatter_block_algorithm 3"
linear="--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_bcast_algorithm 1
        --mca coll_tuned_alltoall_algorithm 1"
crowd="-n 8 --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"

# job PROGRAM NAME SETTING LAUNCHER SIZES [PATTERN]
# A setting that changes only some collectives runs only those that match its pattern.
job() {
    local chosen named=" ${settings//,/ } "
    chosen=$(tr -s ', ' '\n' <<<"$collectives" | grep -iE "${6:-.}") || return 0
    [[ -z $settings || $3 == "onehop alone" || ${named,,} == *" $3 "* ]] || return 0
    echo "compare: $2, $3" >&2
    # shellcheck disable=SC2086 # the launcher, the collectives and the sizes are lists of words
    $4 "$folder/$1" "$2" "$3" $chosen ${5//,/ } </dev/null
}

pairs_openmpi() {
    job openmpi openmpi default "${pair[openmpi]}" "$sizes"
    job openmpi openmpi eager "${pair[openmpi]} $eager" "$sizes"
    job openmpi openmpi ring "${pair[openmpi]} $ring" "$sizes" reduce
    job openmpi openmpi eager+ring "${pair[openmpi]} $eager $ring" "$sizes" reduce
    job openmpi openmpi linear "${pair[openmpi]} $linear" "$sizes" 'broadcast|to.?all'
    job openmpi openmpi eager+linear "${pair[openmpi]} $eager $linear" "$sizes" 'broadcast|to.?all'
    job openmpi openmpi sm "${pair[openmpi]} --mca coll_sm_priority 100" "$sizes" 'broadcast|all.?reduce'
}

pairs_mpich() {
    job mpich mpich default "${pair[mpich]}" "$sizes"
    job mpich mpich eager "${pair[mpich]} -genv UCX_RNDV_THRESH inf" "$sizes"
}

crowded_openmpi() {
    job openmpi openmpi yield "$openmpi $crowd" 14K
    job openmpi openmpi eager+yield "$openmpi $crowd $eager" 14K
}

crowded_mpich() {
    job mpich mpich default "$mpich -n 8" 14K
}

for part in ${parts//,/ }; do
    case ${part,,} in
    pairs | crowded) for peer in "${peers[@]}"; do "${part,,}_$peer"; done ;;
    types) job "$1" types "onehop alone" "${pair[$1]}" "$sizes" ;;
    scaling) job "$1" scaling "onehop alone" "${pair[$1]}" "64M 256M 640M" ;;
    *)
        echo "compare: PARTS has \"$part\"; it takes pairs, crowded, types and scaling" >&2
        exit 2
        ;;
    esac
done >"$folder/rows.jsonl"

if [ ! -s "$folder/rows.jsonl" ]; then
    echo "compare: no job has these COLLECTIVES, PARTS and SETTINGS" >&2
    exit 2
fi
machine=$(LC_ALL=C lscpu | sed -n '/^Model name/{s/.*: *//p;q}')
"$folder/report" "$folder/results.json" "$machine" <"$folder/rows.jsonl"
