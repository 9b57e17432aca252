#!/bin/bash
# run.sh FOLDER PEER...: runs FOLDER/PEER once under each of that MPI's settings, prints the tables,
# and writes FOLDER/results.json. Every job's own rows stay in FOLDER/rows.jsonl.
# COLLECTIVES, SIZES, INPUTS, PARTS and SETTINGS in the environment narrow it, and REPEATS runs each
# job that many times.
set -euo pipefail

folder=$(realpath "$1")
shift
collectives=${COLLECTIVES:-all-reduce all-gather reduce-scatter broadcast all-to-all}
sizes=${SIZES:-8 1K 14K 32K 128K 1M 8M 64M}
inputs=${INPUTS:-rewritten untouched}
parts=${PARTS:-pairs ranks crowded types scaling}
settings=${SETTINGS:-}
repeats=${REPEATS:-1}
# The first CPU of each core that this job may use.
mapfile -t cpus < <(lscpu -p=CPU,CORE | awk -F, -v allowed="$(taskset -pc $$ | sed 's/.*: //')" '
    BEGIN { for (n = split(allowed, spans, ","); n; n--) { ends = split(spans[n], span, "-")
                for (cpu = +span[1]; cpu <= +span[ends]; cpu++) may[cpu] } }
    $1 in may && !seen[$2]++ { print $1 }')
cores=${#cpus[@]}

refuse() {
    echo "compare: $1" >&2
    exit 2
}

leave_out() { echo "left out: $1"; }

# Otherwise an MPI pays for page faults in its temporary buffers on every large call.
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000

# The program pins its ranks itself, so that every MPI has the same cores.
declare -A launchers=(
    [intelmpi]="env I_MPI_ROOT=$folder/mpi/intelmpi I_MPI_FABRICS=shm
                $folder/mpi/intelmpi/bin/mpiexec.hydra -launcher fork -iface lo -genv I_MPI_PIN off"
    [openmpi5]="$folder/mpi/openmpi5/bin/mpirun --allow-run-as-root --bind-to none
                --mca pml ob1 --mca btl self,sm"
    [mpich5]="$folder/mpi/mpich5/bin/mpiexec -iface lo -genv UCX_TLS self,sm"
    [openmpi]="mpirun.openmpi --allow-run-as-root --bind-to none --mca pml ob1
               --mca btl self,vader --mca oob_tcp_if_include lo"
    [mpich]="mpirun.mpich -iface lo -genv UCX_TLS self,sm"
)

# job NAME SETTING OPTIONS [PATTERN], for $peer, with $ranks on $most_cores and $sizes.
# A setting that changes only some collectives runs only those that match its pattern.
job() {
    local chosen named=" ${settings//,/ } " turn
    chosen=$(tr -s ', ' '\n' <<<"$collectives" | grep -iE "${4:-.}") || return 0
    [[ -z $settings || $2 == "onehop alone" || ${named,,} == *" $2 "* ]] || return 0
    for ((turn = 0; turn < repeats; turn++)); do
        echo "compare: $1, $2, $ranks ranks" >&2
        # shellcheck disable=SC2086 # these are lists of words
        ${launchers[$peer]} -n "$ranks" $3 "$folder/$peer" "$1" "$2" "${cpus[*]:0:most_cores}" \
            $chosen ${sizes//,/ } ${inputs//,/ } </dev/null
    done
}

pinned_intelmpi() {
    job "$peer" default ""
    job "$peer" doubling "-genv I_MPI_ADJUST_ALLREDUCE 1 -genv I_MPI_ADJUST_ALLGATHER 1
        -genv I_MPI_ADJUST_REDUCE_SCATTER_BLOCK 1 -genv I_MPI_ADJUST_BCAST 1
        -genv I_MPI_ADJUST_ALLTOALL 2"
    job "$peer" ring "-genv I_MPI_ADJUST_ALLREDUCE 8 -genv I_MPI_ADJUST_ALLGATHER 3
        -genv I_MPI_ADJUST_REDUCE_SCATTER_BLOCK 2 -genv I_MPI_ADJUST_BCAST 9
        -genv I_MPI_ADJUST_ALLTOALL 3"
}

# The argument is the name of the shared-memory transport.
pinned_any_openmpi() {
    local eager="--mca btl_$1_single_copy_mechanism none --mca btl_$1_eager_limit 32768"
    local tuned="--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 4
        --mca coll_tuned_reduce_scatter_block_algorithm 3 --mca coll_tuned_bcast_algorithm 1
        --mca coll_tuned_alltoall_algorithm 1"
    [[ $1 == vader ]] || eager="--mca smsc ^cma --mca btl_sm_eager_limit 32768"
    job "$peer" default ""
    job "$peer" eager "$eager"
    job "$peer" ring "$tuned" 'reduce|broadcast|to.?all'
    job "$peer" eager+ring "$eager $tuned" 'reduce|broadcast|to.?all'
}

pinned_openmpi5() { pinned_any_openmpi sm; }

pinned_openmpi() {
    pinned_any_openmpi vader
    job "$peer" sm "--mca coll_sm_priority 100" 'broadcast|all.?reduce'
}

pinned_mpich5() {
    job "$peer" default ""
    job "$peer" cma "-genv MPIR_CVAR_CH4_CMA_ENABLE 1"
    job "$peer" sm "-genv MPIR_CVAR_BCAST_POSIX_INTRA_ALGORITHM release_gather
        -genv MPIR_CVAR_ALLREDUCE_POSIX_INTRA_ALGORITHM release_gather" 'broadcast|all.?reduce'
}

pinned_mpich() {
    job "$peer" default ""
    job "$peer" eager "-genv UCX_RNDV_THRESH inf"
}

crowded() {
    local yield="--oversubscribe --mca mpi_yield_when_idle 1"
    case $peer in
    intelmpi) job "$peer" yield "-genv I_MPI_THREAD_YIELD 2 -genv I_MPI_SPIN_COUNT 1" ;;
    openmpi*) job "$peer" yield "$yield" ;;
    *) job "$peer" default "" ;;
    esac
}

run_part() {
    local peer=${peers[0]} ranks=2 most_cores=$cores sizes=$sizes
    case $1 in
    pairs) for peer in "${peers[@]}"; do "pinned_$peer"; done ;;
    profile)
        local inputs=profile collectives=${COLLECTIVES:-all-reduce all-gather reduce-scatter}
        sizes=${SIZES:-14K 32K 128K 1M}
        if ((cores < 2)); then leave_out "the profile, on one core"; else "pinned_$peer"; fi
        ;;
    ranks)
        sizes=${SIZES:-1K 14K 128K 1M 32M}
        for ranks in 4 8 16; do
            if ((ranks > cores)); then
                leave_out "$ranks pinned ranks, on $cores cores"
            else
                for peer in "${peers[@]}"; do "pinned_$peer"; done
            fi
        done
        ;;
    crowded)
        ranks=8 most_cores=2 sizes=14K
        for peer in "${peers[@]}"; do crowded; done
        ;;
    types) job types "onehop alone" "" ;;
    scaling) sizes="64M 256M 640M" && job scaling "onehop alone" "" ;;
    *) refuse "PARTS has \"$1\"; it takes pairs, ranks, crowded, types, scaling and profile" ;;
    esac
}

[[ $repeats =~ ^[1-9][0-9]?$ ]] || refuse "REPEATS is \"$repeats\"; it takes 1 to 99"
peers=()
{
    for peer in "${@,,}"; do
        [[ -v launchers[$peer] ]] || refuse "PEERS has \"$peer\"; it takes ${!launchers[*]}"
        if [[ -x $folder/$peer ]]; then peers+=("$peer"); else leave_out "$peer, which is not installed"; fi
    done
    ((${#peers[@]})) || refuse "none of these MPIs is installed: $*"
    for part in ${parts//,/ }; do run_part "${part,,}"; done
} >"$folder/rows.jsonl"

[[ -s $folder/rows.jsonl ]] || refuse "no job has these COLLECTIVES, PARTS and SETTINGS"
machine=$(LC_ALL=C lscpu | sed -n '/^Model name/{s/.*: *//p;q}')
"$folder/report" "$folder/results.json" "$machine" "$cores" <"$folder/rows.jsonl"
